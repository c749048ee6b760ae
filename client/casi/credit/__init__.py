"""The maths, in NumPy. Nothing here knows of gRPC, Redis or metrics."""
