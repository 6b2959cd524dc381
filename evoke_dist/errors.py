"""Edit client/evoke_client/errors.py, and import from there."""

from evoke_client.errors import *  # noqa: F403
