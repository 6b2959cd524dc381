"""`evoke serve`."""

import contextlib
import time
from typing import Annotated

from typer import Option

from evoke_dist.cli import display, options

_CHECK_SECONDS = 2.0


def serve(
    host: Annotated[str, Option(help="On a cluster, an address of the head.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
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
    """Serve OpenAI's and TGI's routes, until interrupted."""
    defaults = {"budget": budget, "policy": policy, "codec": codec, "idle_seconds": idle_seconds}
    with display.connected(address, model=model, dtype=dtype, data_dir=data_dir, **defaults) as client:
        served = client.serve(host, port)
        if host not in ("127.0.0.1", "localhost", "::1"):
            display.note("There is no authentication: whoever can reach this port can use and read every session.")
        print(f"Serving {client.info().engines[0].model} at {served.url}", flush=True)
        with contextlib.suppress(KeyboardInterrupt, SystemExit):  # a signal is how a server is meant to end
            while True:
                time.sleep(_CHECK_SECONDS)
                served.check()
