"""The gRPC services of inspection.proto. docs/operations.md describes them."""
