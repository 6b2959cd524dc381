"""The ways to get a service: start a private one, attach to another command's, or deploy or reach one on a cluster."""

import contextlib
import math
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorProxy
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_client.api.calls import DescribeService
from evoke_client.api.requests import DEFAULT_TENANT
from evoke_client.api.results import Progress, ServiceInfo
from evoke_client.errors import InputError, ModelError, StoreError, UnavailableError
from evoke_dist.actors import import_path, instance, ray_internals
from evoke_dist.actors.attachment import Attachment
from evoke_dist.actors.embedded import init_ray, join, local_ray
from evoke_dist.actors.engine_actor import EngineActor
from evoke_dist.actors.protocol import NAMESPACE, ROUTER, Deployment, ForgetAbsentStores, GetDeployment, GetNodeId
from evoke_dist.actors.remote import get, get_first, kill
from evoke_dist.actors.router import layout
from evoke_dist.actors.router.member import start_actor
from evoke_dist.actors.router.router import Router
from evoke_dist.actors.service import Service
from evoke_dist.config import CLIENT_SETTINGS, GRPC_PORT, HTTP_PORT, HTTP_SETTINGS, Settings, split_address
from evoke_dist.policies import check_policy
from evoke_dist.serving.access import Access, load_access

_ROUTER_THREADS = 32
_CLOSE_SECONDS, _HTTP_SECONDS = 660.0, 60.0
_CLIENT_SCHEME, _CLIENT_PORT = "ray://", 10001
_REACH_SECONDS = 5.0
_FIRST_START_SECONDS = 60.0
_CLUSTER_ONLY = {"http_address": None, "node_labels": ""}  # a config file may be shared with `evoke deploy`
# The process that a head forks for each client sometimes dies at once, unless gRPC's fork handlers are off there.
_CRASH_SIGNS = ("Starting Ray client server failed", "in start_specific_server")

warnings.filterwarnings("ignore", "More than 10MB of messages", module="ray.util.client")  # documents, sent in pieces

_lock = threading.Lock()
_clients: list[str] = []  # the address of each open client; Ray allows a process only one cluster


@contextlib.contextmanager
def embedded_service(settings: Settings) -> Iterator[Service]:
    """Runs the same actors as a cluster does, on this machine, until the `with` block ends."""
    if _clients:
        raise InputError(f"this process is connected to {_clients[0]}: close that client first")
    settings, home = settings.on_this_machine().model_copy(update=_CLUSTER_ONLY), os.path.expanduser("~")
    access, folders = _checked_access(settings), import_path.user_folders()
    with local_ray():
        node_id = ray.get_runtime_context().get_node_id()
        deployment = Deployment(
            settings,
            access,
            node_id,
            home,
            uuid.uuid4().hex,
            policy_folders=folders,
            keys_path=_keys_path(settings),
            hub_token=os.getenv("HF_TOKEN"),
        )
        with _early_engines(deployment):
            router = _start_router(deployment, node_id)
            try:
                with contextlib.closing(Service(deployment.namespace)) as service:
                    yield service
            finally:
                if ray.is_initialized():
                    _stop_router(router)


@contextlib.contextmanager
def _early_engines(deployment: Deployment) -> Iterator[None]:
    """Engines take longest to start, so they do not wait for the router, which then finds them by their names."""
    settings = deployment.settings
    nodes = [node for node in layout.usable_nodes(ray.nodes(), settings) if node.id == deployment.only_node]
    # Ranks need the router's placement groups. On a program's own Ray, an engine inherits the router's environment.
    needs_router = settings.tensor_parallel_size > 1 or import_path.actor_environment() is not None
    places = {} if needs_router else layout.engines(nodes, settings, running=(), draining=())
    engines = [
        start_actor(EngineActor, name, node, deployment, num_gpus=min(node.gpus, 1)) for name, node in places.items()
    ]
    try:
        yield
    finally:
        if ray.is_initialized():
            for engine in engines:
                kill(engine)


@contextlib.contextmanager
def attached_service(folder: Path, owner: instance.Instance) -> Iterator[Service]:
    with (
        _cluster(owner.ray_address, lambda _: join(owner)),
        contextlib.closing(Attachment(folder, owner)) as attachment,
        contextlib.closing(Service(owner.namespace, attachment.guard)) as service,
    ):
        yield service


@contextlib.contextmanager
def cluster_service(address: str) -> Iterator[Service]:
    with _cluster(address):
        if _deployed_router() is None:
            raise UnavailableError(f"EVOKE is not deployed at {address}: run `evoke deploy --address {address}`")
        with contextlib.closing(Service(NAMESPACE)) as service:
            yield service


def deploy(
    address: str, settings: Settings, report: Callable[[Progress], None], forget_absent: bool = False
) -> ServiceInfo:
    """Leaves the service running. One that runs with other settings is stopped cleanly and replaced."""
    from huggingface_hub import get_token

    own = {
        name: getattr(Settings(), name)
        for name in CLIENT_SETTINGS - (HTTP_SETTINGS if settings.http_address else set())
    }
    settings = settings.model_copy(update=own | {"grpc_address": settings.grpc_address or f"127.0.0.1:{GRPC_PORT}"})
    access = _checked_access(settings)
    with _cluster(address):
        router = _deployed_router()
        if router is not None and _deployed_with(router) != (settings, access):
            _stop_router(router)
            router = None
        if router is None:
            head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
            folders = () if address.startswith(_CLIENT_SCHEME) else import_path.user_folders()
            is_on_head = (
                not address.startswith(_CLIENT_SCHEME) and head["NodeID"] == ray.get_runtime_context().get_node_id()
            )
            keys_path = _keys_path(settings) if is_on_head else None
            _start_router(
                Deployment(settings, access, policy_folders=folders, keys_path=keys_path, hub_token=get_token()),
                head["NodeID"],
                lifetime="detached",
            )
        service = Service(NAMESPACE)
        try:
            service.wait_until_ready(report)
        except (ModelError, StoreError, InputError):  # so that deploying again tries again
            if router := _deployed_router():
                _stop_router(router)
            raise
        if forget_absent:
            service.submit(ForgetAbsentStores()).result()
        deadline = time.monotonic() + _HTTP_SECONDS
        while (
            not ((info := service.submit(DescribeService(DEFAULT_TENANT)).result()).http_urls or info.errors)
            and settings.http_address
            and time.monotonic() < deadline
        ):
            time.sleep(0.5)
        return info


def undeploy(address: str) -> None:
    with _cluster(address):
        if (router := _deployed_router()) is not None:
            _stop_router(router)


def _checked_access(settings: Settings) -> Access:
    access = load_access(settings)
    if settings.grpc_address:
        access.check_host(split_address(settings.grpc_address, GRPC_PORT)[0])
    if settings.http_address:
        access.check_host(split_address(settings.http_address, HTTP_PORT)[0])
        if settings.policy:
            check_policy(settings.policy)
    if (settings.min_engines or 1) > (settings.max_engines or math.inf):
        raise InputError(f"min_engines is {settings.min_engines}, which is more than max_engines")
    return access


def _keys_path(settings: Settings) -> Path | None:
    """A pipe can be read only once."""
    path = settings.keys_file and settings.keys_file.expanduser().absolute()
    return path if path and path.is_file() else None


def _deployed_router() -> ActorProxy[Router] | None:
    try:
        return ray.get_actor(ROUTER, NAMESPACE)
    except ValueError:
        return None


def _deployed_with(router: ActorProxy[Router]) -> tuple[Settings, Access]:
    deployment: Deployment = get(router.run.remote(GetDeployment()), "the router", 120)
    return deployment.settings, deployment.access


def _start_router(deployment: Deployment, node_id: str, **options: Any) -> ActorProxy[Router]:
    placed = NodeAffinitySchedulingStrategy(node_id, soft=False)
    named = {"name": ROUTER, "namespace": deployment.namespace, "get_if_exists": True}
    router = ray.remote(Router).options(
        num_cpus=0,
        max_restarts=-1,
        enable_task_events=False,
        max_concurrency=_ROUTER_THREADS,
        scheduling_strategy=placed,
        runtime_env=import_path.actor_environment(),  # the engines and stores inherit it
        **named,
        **options,
    )
    handle: ActorProxy[Router] = router.remote(deployment)
    try:
        first = handle.run.remote(GetNodeId())
        if deployment.only_node:
            _kill_if_it_restarts(handle, first)
        get_first(first, "the router")
    except BaseException:
        kill(handle)
        raise
    return handle


def _kill_if_it_restarts(router: ActorProxy[Router], first: "ray.ObjectRef[Any]") -> None:
    """Ray would restart for ever a router that dies while it starts, and its first call would wait all that time."""
    deadline = time.monotonic() + _FIRST_START_SECONDS
    while not ray.wait([first], timeout=0.5)[0] and time.monotonic() < deadline:
        if ray_internals.has_restarted(router):
            return kill(router)


def _stop_router(router: ActorProxy[Router]) -> None:
    with contextlib.suppress(UnavailableError):
        get(router.close.remote(), "the router", _CLOSE_SECONDS)
    kill(router)
    deadline = time.monotonic() + _REACH_SECONDS
    with contextlib.suppress(UnavailableError):
        while time.monotonic() < deadline:  # until its name is free
            get(router.run.remote(GetNodeId()), "the router", _REACH_SECONDS)


@contextlib.contextmanager
def _cluster(address: str, connect: Callable[[str], None] | None = None) -> Iterator[None]:
    with _lock:
        if _clients and address != _clients[0]:
            raise InputError(f"this process is connected to {_clients[0]}: close that client first")
        if not _clients:
            if ray.is_initialized():
                raise InputError(f"cannot connect to {address}: this process already uses another Ray")
            (connect or _connect)(address)
        _clients.append(address)
    try:
        yield
    finally:
        with _lock:
            _clients.pop()
            if not _clients:
                ray.shutdown()


def _connect(address: str) -> None:
    if address != "auto":  # Ray itself would try for a minute
        host, _, port = address.removeprefix(_CLIENT_SCHEME).partition(":")
        if "/" in host or not host or not (port or "0").isdigit():
            raise InputError(f"{address!r} is not an address such as ray://HOST:{_CLIENT_PORT}")
        address = address if port else f"{_CLIENT_SCHEME}{host}:{_CLIENT_PORT}"
        try:
            socket.create_connection((host, int(port or _CLIENT_PORT)), _REACH_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise UnavailableError(
                f"nothing answers at {address} ({getattr(error, 'strerror', None) or error})"
            ) from None
    for attempts_left in (4, 3, 2, 1, 0):
        try:
            return init_ray({}, address=address, namespace=NAMESPACE)
        except Exception as error:  # Ray raises many kinds, for tokens and for versions too
            ray.shutdown()
            reason = " ".join(str(error).split())
            if not attempts_left or not any(sign in reason for sign in _CRASH_SIGNS):
                raise UnavailableError(f"cannot connect to Ray at {address}: {reason[:400]}") from None
