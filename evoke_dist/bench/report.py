"""What a benchmark returns, and the service that it runs against."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import evoke_dist
from evoke_dist.errors import EvokeError

if TYPE_CHECKING:
    from evoke_dist.client import Client  # imports Ray


@dataclass(frozen=True)
class Bar:
    name: str
    value: float
    limit: float
    at_least: bool = True

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit

    @property
    def verdict(self) -> str:
        return f"at {'least' if self.at_least else 'most'} {self.limit:g}: {'met' if self.met else 'NOT MET'}"


@dataclass
class Report:
    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    plotted: Mapping[str, Sequence[float]] = field(default_factory=dict)  # each label's runs
    unit: str = ""  # of those

    def as_json(self) -> dict[str, Any]:
        return {"title": self.title, "rows": self.rows, "bars": [asdict(bar) | {"met": bar.met} for bar in self.bars]}


@contextlib.contextmanager
def figure(path: Path, height_inches: float = 3.8) -> Iterator[Any]:
    """Gives axes to draw on, and saves them."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise EvokeError("plots need matplotlib: install the bench extra, and run this again") from None
    drawn = Figure((7.5, height_inches), layout="constrained")
    (axes := drawn.subplots()).spines[["top", "right"]].set_visible(False)
    yield axes
    drawn.savefig(path, dpi=110, metadata={"Software": None})


@contextlib.contextmanager
def fresh_service(model: str, **settings: Any) -> Iterator["Client"]:
    """An embedded service whose stores start empty."""
    with (
        tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder,
        evoke_dist.connect("", model=model, data_dir=folder, **settings) as client,
    ):
        yield client


def setting(client: "Client") -> str:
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
