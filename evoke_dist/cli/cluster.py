"""`evoke deploy`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from evoke_dist.cli import display, options
from evoke_dist.config import load_settings
from evoke_dist.telemetry.machine import format_bytes


def deploy(
    address: Annotated[str, Option(metavar="ray://HOST:PORT", help="Or `auto` on a node of the cluster.")] = "auto",
    model: options.Model = None,
    dtype: options.DType = None,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="A lasting folder on every node.")] = None,
    replicas: Annotated[int | None, Option(help="Copies of each block and log. [default: 2]")] = None,
    grpc_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="On the head, for `evoke inspect`. [default: 127.0.0.1:50051]")
    ] = None,
    keys_file: options.KeysFile = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    stop: Annotated[bool, Option("--stop", help="Write everything to disk, and stop the service.")] = False,
    forget_absent_stores: Annotated[
        bool, Option("--forget-absent-stores", help="Go on without lost nodes, giving up what only they had.")
    ] = False,
) -> None:
    """Start the service on a Ray cluster whose nodes all have evoke-dist, and leave it running."""
    from evoke_dist.actors import connections  # imports Ray

    if stop:
        connections.undeploy(address)
        return display.note("Stopped.")
    settings = load_settings(
        model=model,
        dtype=dtype,
        data_dir=data_dir,
        replicas=replicas,
        grpc_address=grpc_address,
        keys_file=keys_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    with display.progress_bar() as show:
        info = connections.deploy(address, settings, show, forget_absent_stores)
    for engine in info.engines:
        print(f"engine {engine.name}: {engine.model}, {engine.device}, {engine.dtype}, kernels: {engine.kernels}")
    for store in info.stores:
        warm, cold = format_bytes(store.warm.limit_bytes), format_bytes(store.cold.limit_bytes)
        print(f"store at {store.address}: {warm} warm, {cold} cold")
    if info.inspection_address:
        print(f"inspection on the head at {info.inspection_address}")
    for error in info.errors:
        display.note(f"error on {error}")
    if info.absent_stores:
        display.note(f"{len(info.absent_stores)} stores from before have not joined yet.")
    print("EVOKE is running. Nodes that join later are put to use.")
