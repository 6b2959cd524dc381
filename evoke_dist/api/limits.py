"""Edit client/evoke_client/api/limits.py, and import from there."""

from evoke_client.api.limits import *  # noqa: F403
