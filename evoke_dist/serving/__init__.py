"""The HTTP server: OpenAI's routes and TGI's. docs/http.md describes them."""
