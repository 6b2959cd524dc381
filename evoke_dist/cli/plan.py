"""`evoke plan`: capacity planning."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from evoke_client.api.requests import SessionOptions
from evoke_client.errors import BudgetError, InputError
from evoke_dist.cli import options
from evoke_dist.cli.tables import escape, table

_DEFAULT_BUDGET_TOKENS = 4096
_LLAMA_3 = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 8192}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_BUILT_IN = {  # these models' own configs are gated on the hub
    name: _LLAMA_3 | dict(zip(_SIZES, sizes, strict=True), dtype="bfloat16")
    for name, sizes in {"llama-3-8b": (32, 4096, 14_336, 32), "llama-3-70b": (80, 8192, 28_672, 64)}.items()
}
_MODEL_HELP = f"A Hugging Face model id, a folder, a config.json, or one of {', '.join(_BUILT_IN)}."


def _count(text: str | int) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([km]?)", re.sub("[,_]", "", str(text).lower()))
    count = float(match[1]) * {"": 1, "k": 1e3, "m": 1e6}[match[2]] if match else 0
    if count < 1 or abs(count - round(count)) > 1e-3:
        raise BadParameter(f"{text!r} is not a count such as 100000 or 100k")
    return round(count)


def plan(
    model: Annotated[str, Option(metavar="ID_OR_DIR", help=_MODEL_HELP)],
    context: Annotated[int, Option(parser=_count, metavar="TOKENS", help="The length of each session.")],
    sessions: Annotated[int, Option(parser=_count, metavar="N")] = 1,
    budget: Annotated[int | None, Option(parser=_count, metavar="TOKENS", help="[default: 4096]")] = None,
    active: Annotated[int | None, Option(parser=_count, metavar="N", help="In use at once. [default: all]")] = None,
    dtype: options.DType = None,
    quantization: options.Quantization = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    revision: options.Revision = None,
    codec: options.Codec = None,
    replicas: Annotated[int, Option(min=1, help="Use 1 for a single machine.")] = 2,
    restore_ms: Annotated[int, Option(min=1, help="How long a turn may spend restoring KV.")] = 100,
    prefill_rate: Annotated[int, Option(parser=_count, metavar="N", help="Tokens per second per engine.")] = 10_000,
    as_json: options.Json = False,
) -> None:
    """Estimate the size of each tier and the network bandwidth, from a model's config alone."""
    codec = SessionOptions("plan", codec=codec).codec or "raw"
    if (active := active or sessions) > sessions:
        raise InputError(f"--active is {active}, but there are only {sessions} sessions")

    import torch  # imported late, because it takes seconds
    import transformers

    from evoke_dist.model import hub
    from evoke_dist.model.capacity import Workload, capacity
    from evoke_dist.model.loading import check_plan, choose_dtype
    from evoke_dist.model.paths import read_architecture

    transformers.logging.set_verbosity_error()  # its hints on kernels are for a machine that runs the model
    is_file = model.endswith(".json") and Path(model).is_file()
    built_in = None if Path(model).is_dir() else _BUILT_IN.get(model.lower())
    shape = read_architecture(
        model, built_in or (hub.read_json(Path(model)) if is_file else hub.read_config(model, revision))
    )
    bits = check_plan(model, shape, quantization, ranks := tensor_parallel_size or 1)
    if (budget := budget or min(_DEFAULT_BUDGET_TOKENS, shape.window_tokens)) > shape.window_tokens:
        raise BudgetError(f"the budget of {budget} tokens exceeds the model's window of {shape.window_tokens}")
    precision = choose_dtype(dtype, shape, torch.device("cpu"))
    load = Workload(context, sessions, budget, active, codec, replicas, restore_ms / 1000, prefill_rate)
    need, dtype = capacity(shape, precision, load, bits, ranks), str(precision).removeprefix("torch.")
    if as_json:
        fields = {"model": model, "dtype": dtype, "quantization": quantization, "tensor_parallel_size": ranks}
        fields |= dataclasses.asdict(load) | dataclasses.asdict(need)
        return print(json.dumps(fields))
    stored = f", or {need.stored_bytes_per_token:,} stored as {codec}" * (codec != "raw")
    print(escape(f"{model}, {dtype}: {need.kv_bytes_per_token:,} bytes of KV a token{stored}"))
    if need.state_bytes:
        print(f"Its recurrent layers have a state of {_size(need.state_bytes)}, whatever a session's length.")
    print(f"One session of {context:,} tokens has {_size(need.session_bytes)} of KV.\n")
    copies = f"x {replicas} replicas"
    restore = f"for an engine to restore a whole budget, {_size(need.restore_bytes_per_turn)}, in {restore_ms} ms"
    rows = [
        ("weights", _size(need.weights_bytes), f"on each of an engine's {ranks} GPUs" if ranks > 1 else "on each GPU"),
        ("hot", _size(need.hot_bytes), f"over all GPUs: {active:,} active x {_size(need.hot_bytes_per_session)}"),
        ("warm", _size(need.warm_bytes), f"of RAM, to keep the active off the disk: {active:,} sessions {copies}"),
        ("cold", _size(need.cold_bytes), f"{sessions:,} sessions {copies}; the files may take twice that"),
        ("logs", _size(need.log_bytes), "on disk too"),
        ("summaries", _size(need.summary_bytes), "of the engines' host RAM"),
        ("link in", _rate(need.read_bytes_per_second), restore),
        ("link out", _rate(need.write_bytes_per_second), f"for an engine that reads {prefill_rate:,} tokens a second"),
    ]
    print(table(["what", "needs", ""], rows))


def _size(count: float) -> str:
    """Formats bytes in decimal units, which disk and network vendors use."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def _rate(bytes_per_second: int) -> str:
    return f"{bytes_per_second * 8 / 1e9:,.2f} Gb/s"
