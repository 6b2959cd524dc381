"""Edit client/evoke_client/api/requests.py, and import from there."""

from evoke_client.api.requests import *  # noqa: F403
