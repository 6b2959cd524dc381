"""What a benchmark returns, and the service that it runs against."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from evoke_dist.client import Client, connect


@dataclass(frozen=True)
class Bar:
    name: str
    value: float
    limit: float
    at_least: bool = True

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit


@dataclass
class Report:
    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)


@contextlib.contextmanager
def fresh_service(model: str, **settings: Any) -> Iterator[Client]:
    """An embedded service whose stores start empty."""
    with (
        tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder,
        connect("", model=model, data_dir=folder, **settings) as client,
    ):
        yield client


def setting(client: Client) -> str:
    engine = client.info().engines[0]
    return f"{engine.model}, {engine.device}, {engine.dtype}, {engine.kernels}"


def tokenizer_of(model: str) -> Any:
    from evoke_dist.model import hub, loading  # imports torch, which most benchmarks can do without

    return loading.load_tokenizer(model, hub.fetch(model))


def token_counter(model: str) -> Callable[[str], int]:
    tokenizer = tokenizer_of(model).backend_tokenizer
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, then the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
