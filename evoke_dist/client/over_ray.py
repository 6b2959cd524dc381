"""The client over Ray: to a cluster, to a private service, or to the service of another program on this machine."""

import asyncio
import contextlib
from collections.abc import Sequence

from evoke_client import AsyncClient, Client
from evoke_client.api.calls import DescribeService
from evoke_client.api.requests import DEFAULT_TENANT, check_codec
from evoke_client.errors import FolderInUseError, InputError
from evoke_client.files.reading import Decoded
from evoke_client.session import OnProgress
from evoke_client.transport import Profile
from evoke_dist.actors import instance
from evoke_dist.actors.connections import attached_service, cluster_service, embedded_service
from evoke_dist.actors.http.served import Served, http_server
from evoke_dist.actors.protocol import GetDeployment
from evoke_dist.actors.service import Service
from evoke_dist.config import Settings, join_address
from evoke_dist.documents.files import start_decoding
from evoke_dist.policies import check_policy


class RayTransport:
    def __init__(self, service: Service, profile: Profile) -> None:
        self.run = service.run
        self._profile = profile

    async def profile(self) -> Profile:
        return self._profile

    async def decode(self, data: bytes, name: str, encoding: str | None) -> Decoded:
        return await asyncio.wrap_future(await asyncio.to_thread(start_decoding, data, name, encoding))

    async def close(self) -> None:
        """`RayClient` leaves Ray, which it must do on the caller's thread."""


class RayClient(Client):
    def __init__(self, service: Service, settings: Settings, opened: contextlib.ExitStack, attached: bool) -> None:
        """An attached client takes the settings that it lacks from the service's owner."""
        self.attached = attached
        self._service = service
        self._settings = settings
        self._opened = opened
        deployed = service.submit(GetDeployment()).result().settings
        self._owner = deployed if attached else Settings()
        tenant = settings.tenant or DEFAULT_TENANT
        engines = service.submit(DescribeService(tenant)).result().engines if deployed.model_sampling else []
        sampling = engines[0].sampling_defaults if engines else {}
        transport = RayTransport(
            service, Profile(tenant, self._owner.budget, self._owner.policy, self._owner.codec, sampling)
        )
        inner = AsyncClient(transport, budget=settings.budget, policy=settings.policy, codec=settings.codec)
        super().__init__(inner, settings.address)

    def serve(self, host: str = "127.0.0.1", port: int = 8000, grpc_port: int | Sequence[int] = ()) -> Served:
        own = self._settings
        given = {
            name: getattr(own, name) for name in ("budget", "policy", "codec", "default_max_tokens", "idle_seconds")
        }
        chosen = {name: value for name, value in given.items() if name in own.model_fields_set}
        settings = self._owner.model_copy(
            update=chosen | {"cors_origins": own.cors_origins, "http_address": join_address(host, port)}
        )
        check_codec(settings.codec)
        if settings.policy:
            check_policy(settings.policy)
        grpc_ports = [grpc_port] if isinstance(grpc_port, int) else grpc_port
        return self._opened.enter_context(http_server(self._service, settings, grpc_ports))

    def close(self) -> None:
        """An embedded service first writes its warm blocks to disk, and leaves no process behind."""
        try:
            super().close()
        finally:
            self._opened.close()


def connect_over_ray(settings: Settings, named: set[str], progress: OnProgress | None, attach: bool) -> Client:
    """`named` are the service's settings that the caller gave, which a running service must have."""

    def connected(way: contextlib.AbstractContextManager[Service], checked: set[str], attached: bool = False) -> Client:
        with contextlib.ExitStack() as opened:
            service = opened.enter_context(way)
            service.wait_until_ready(progress or (lambda _: None))
            _check_agreement(service, settings, checked)
            kept = contextlib.ExitStack()
            client = RayClient(service, settings, kept, attached)
            kept.enter_context(opened.pop_all())
            return client

    if settings.address:
        return connected(cluster_service(settings.address), named)
    folder = settings.data_folder()
    settings = settings.on_this_machine()
    if not (attach and (owner := instance.find(folder))):
        try:
            return connected(embedded_service(settings), set())
        except FolderInUseError:  # another command was quicker, and has announced itself by now
            if not (attach and (owner := instance.find(folder))):
                raise
    return connected(attached_service(folder, owner), named - {"data_dir"}, attached=True)


def _check_agreement(service: Service, wanted: Settings, names: set[str]) -> None:
    """A running service has its own settings. Asking for others is an error, so that none is silently ignored."""
    if not names:
        return
    engine = service.submit(DescribeService(DEFAULT_TENANT)).result().engines[0]
    deployed = service.submit(GetDeployment()).result().settings
    actual = deployed.model_copy(update={"model": engine.model, "dtype": engine.dtype})
    place = wanted.address or wanted.data_folder()
    remedy = "`evoke deploy`" if wanted.address else "its own command"
    for name in sorted(names):
        if getattr(wanted, name) != getattr(actual, name):
            raise InputError(
                f"the service at {place} has {name} {getattr(actual, name)}, not {getattr(wanted, name)}: "
                f"leave it out, or change it with {remedy}"
            )
