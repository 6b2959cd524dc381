"""The HTTP server as an actor: one that a client owns, and the replicas that a deployment keeps."""
