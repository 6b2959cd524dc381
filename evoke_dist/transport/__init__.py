"""The transports that move blocks and logs between an engine and a store: gRPC, UCX and shared memory."""
