"""`evoke inspect` and `evoke admin`: the commands that talk to a running service over gRPC."""
