"""The HTTP server as an actor. The router keeps a deployment's replicas running, and a client keeps its own server."""
