"""`evoke serve`."""

import contextlib
import time
from typing import Annotated

from typer import Option

from evoke_dist.actors import instance
from evoke_dist.cli import options
from evoke_dist.cli.connecting import connected
from evoke_dist.config import GRPC_PORT, load_settings
from evoke_dist.serving.access import load_access

_CHECK_SECONDS = 2.0


def serve(
    host: Annotated[str, Option(help="On a cluster, an address of the head.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None, Option(min=0, max=65535, help=f"For `evoke inspect`. [default: {GRPC_PORT}, or else a free one]")
    ] = None,
    keys_file: options.KeysFile = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    budget: options.Budget = None,
    policy: options.PolicyName = None,
    codec: options.Codec = None,
    idle_seconds: Annotated[
        float | None, Option(help="How long an unused conversation is kept. [default: a day]")
    ] = None,
    model: options.Model = None,
    dtype: options.DType = None,
    data_dir: options.DataDir = None,
    address: options.Address = None,
) -> None:
    """Serve OpenAI's and TGI's routes, metrics and inspection, until interrupted."""
    defaults = {"budget": budget, "policy": policy, "codec": codec, "idle_seconds": idle_seconds}
    own = {"model": model, "dtype": dtype, "data_dir": data_dir}
    guards = {"keys_file": keys_file, "tls_cert": tls_cert, "tls_key": tls_key}
    settings = load_settings(address=address, **own, **guards)
    guards = {name: getattr(settings, name) for name in guards}  # however they were set, the service must have them
    if not settings.address and not instance.find(settings.data_folder()):  # refused before the model has loaded
        load_access(settings).check_host(host)
    with connected(address, finishes=False, waits=False, **own, **guards, **defaults) as client:
        served = client.serve(host, port, (GRPC_PORT, 0) if grpc_port is None else grpc_port)
        print(f"Serving {client.info().engines[0].model} at {served.url}")
        print(f"Inspect it with: evoke inspect cluster --address {served.grpc_address}", flush=True)
        with contextlib.suppress(KeyboardInterrupt, SystemExit):  # a signal is how a server is meant to end
            while True:
                time.sleep(_CHECK_SECONDS)
                served.check()
