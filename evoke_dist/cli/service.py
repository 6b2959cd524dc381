"""`evoke serve` and `evoke deploy`: the commands that start a long-running service."""

import contextlib
import time
from typing import Annotated, Any

from typer import Option

from evoke_client.units import format_bytes
from evoke_dist.actors import instance
from evoke_dist.cli import display, options
from evoke_dist.cli.connecting import connected
from evoke_dist.config import GRPC_PORT, load_settings
from evoke_dist.serving.access import load_access

_CHECK_SECONDS = 0.5
_SECURITY = ("keys_file", "tls_cert", "tls_key")
_CLUSTER = ("store_port", "node_labels", "gpus_per_node", "min_engines", "max_engines", "http_address", "http_replicas")
_HTTP = ("budget", "policy", "codec", "default_max_tokens", "idle_seconds", "cors_origins")


@options.with_flags(*_SECURITY, *_HTTP, *options.MODEL_FLAGS, *options.STORAGE_FLAGS, "address")
def serve(
    host: Annotated[str, Option(help="The address to listen on. On a cluster, one of the head node's.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    grpc_port: Annotated[
        int | None, Option(min=0, max=65535, help=f"For inspection. [default: {GRPC_PORT}, or a free port]")
    ] = None,
    **given: Any,
) -> None:
    """Serve the OpenAI, Anthropic and TGI APIs, metrics and inspection, until interrupted."""
    settings = load_settings(**given)
    given |= {name: getattr(settings, name) for name in _SECURITY}  # the service must have them, wherever they were set
    if not settings.address and not instance.find(settings.data_folder()):  # fail before the model loads
        load_access(settings).check_host(host)
    with connected(finishes=False, waits=False, **given) as client:
        served = client.serve(host, port, (GRPC_PORT, 0) if grpc_port is None else grpc_port)
        info = client.info()
        display.engine_warnings(info)
        print(f"Serving {info.engines[0].model} at {served.url}")
        print(f"Inspect it with: evoke inspect cluster --address {served.grpc_address}", flush=True)
        with contextlib.suppress(KeyboardInterrupt, SystemExit):  # a signal is the normal way to stop a server
            while True:
                time.sleep(_CHECK_SECONDS)
                served.check()


@options.with_flags(*options.MODEL_FLAGS, *options.STORAGE_FLAGS, "replicas", *_SECURITY, *_CLUSTER, *_HTTP)
def deploy(
    address: Annotated[str, Option(metavar="ray://HOST:PORT", help="Or `auto`, on a node of the cluster.")] = "auto",
    grpc_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="On the head, for `evoke inspect`. [default: 127.0.0.1:50051]")
    ] = None,
    stop: Annotated[bool, Option("--stop", help="Write everything to disk, and stop the service.")] = False,
    forget_absent_stores: Annotated[
        bool, Option("--forget-absent-stores", help="Continue without lost nodes. Data that only they had is lost.")
    ] = False,
    **given: Any,
) -> None:
    """Start the service on a Ray cluster, and leave it running. Every node must have evoke-dist installed."""
    from evoke_dist.actors import connections  # imports Ray

    if stop:
        connections.undeploy(address)
        return display.note("Stopped.")
    settings = load_settings(grpc_address=grpc_address, **given)
    with display.progress_bar() as show:
        info = connections.deploy(address, settings, show, forget_absent_stores)
    for engine in info.engines:
        print(f"engine {engine.name}: {engine.model}, {engine.device}, {engine.dtype}, kernels: {engine.kernels}")
    for store in info.stores:
        warm, cold = format_bytes(store.warm.limit_bytes), format_bytes(store.cold.limit_bytes)
        print(f"store at {store.address}: {warm} warm, {cold} cold")
    for url in info.http_urls:
        print(f"HTTP at {url}")
    if info.inspection_address:
        print(f"inspection on the head at {info.inspection_address}")
    display.engine_warnings(info)
    for error in info.errors:
        display.note(f"error on {error}")
    if info.absent_stores:
        display.note(f"{len(info.absent_stores)} stores from before have not joined yet.")
    print("EVOKE is running. Nodes that join later are put to use.")
