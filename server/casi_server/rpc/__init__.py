"""gRPC: streams, admission, credentials and health."""
