"""Import it from there."""

from evoke_client.background import RequestHandle as RequestHandle
