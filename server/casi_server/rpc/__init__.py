"""gRPC: the only part of the server that knows credit.proto."""
