"""Edit client/evoke_client/api/results.py, and import from there."""

from evoke_client.api.results import *  # noqa: F403
