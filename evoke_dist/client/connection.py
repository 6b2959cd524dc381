"""Connecting to a service, as the settings say."""

from pathlib import Path
from typing import Any

import evoke_client
from evoke_client import Client
from evoke_client.api.requests import DEFAULT_TENANT, check_tenant
from evoke_client.errors import InputError
from evoke_client.session import OnProgress
from evoke_dist.config import CLIENT_SETTINGS, HTTP_SCHEMES, Settings, load_settings


def connect(
    address: str | None = None,
    *,
    model: str | Path | None = None,
    data_dir: str | Path | None = None,
    dtype: str | None = None,
    progress: OnProgress | None = None,
    attach: bool = False,
    **settings: Any,
) -> Client:
    """Connects to `ray://HOST:PORT` or `http://HOST:PORT`, or starts a private service. Returns once it can answer.

    With `attach`, a service that already owns the data folder is used, for as long as its own program lets it run.
    """
    given = {"address": address, "model": model, "data_dir": data_dir, "dtype": dtype, **settings}
    loaded = load_settings(**given)
    check_tenant(loaded.tenant or DEFAULT_TENANT)
    named = {name for name, value in given.items() if value is not None} - CLIENT_SETTINGS
    if loaded.address and loaded.address.startswith(HTTP_SCHEMES):
        return _over_http(loaded.address, loaded, named)
    from evoke_dist.client.over_ray import connect_over_ray  # Ray is slow to import

    return connect_over_ray(loaded, named, progress, attach)


def _over_http(address: str, settings: Settings, named: set[str]) -> Client:
    if named:
        raise InputError(f"the server at {address} has its own {min(named)}: leave it out")
    return evoke_client.connect(
        address,
        settings.api_key,
        tenant=settings.tenant,
        tls_ca=settings.tls_ca,
        budget=settings.budget,
        policy=settings.policy,
        codec=settings.codec,
    )
