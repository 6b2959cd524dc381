"""The HTTP server. docs/http.md and docs/agents.md describe its routes."""
