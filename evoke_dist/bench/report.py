"""What all benchmarks share: the report type, its Markdown and plots, and a temporary service to measure."""

import contextlib
import itertools
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import evoke_dist
from evoke_client import Client
from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError

ShowProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class Bar:
    """A target that a measured value must reach (`at_least`) or stay within."""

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
    plotted: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the repeated measurements for each label
    unit: str = ""  # of the plotted values

    def as_json(self) -> dict[str, Any]:
        return {"title": self.title, "rows": self.rows, "bars": [asdict(bar) | {"met": bar.met} for bar in self.bars]}


@contextlib.contextmanager
def figure(path: Path, height_inches: float = 3.8) -> Iterator[Any]:
    """Yields matplotlib axes, and saves the figure to `path` afterwards."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise EvokeError("plots need matplotlib: install the bench extra, and run this again") from None
    drawn = Figure((7.5, height_inches), layout="constrained")
    (axes := drawn.subplots()).spines[["top", "right"]].set_visible(False)
    yield axes
    drawn.savefig(path, dpi=110, metadata={"Software": None})


@contextlib.contextmanager
def fresh_service(model: str, **settings: Any) -> Iterator[Client]:
    """Starts an embedded service with an empty data folder. Drafts are off: looping replies would flatter them."""
    settings = {"draft_tokens": 0} | settings
    with (
        tempfile.TemporaryDirectory(prefix="evoke-bench-") as folder,
        evoke_dist.connect("", model=model, data_dir=folder, object_store="", **settings) as client,
    ):
        yield client


def setting(client: Client) -> str:
    """Describes the engine's model, device, dtype and kernels, for a report's title."""
    engine = client.info().engines[0]
    return f"{engine.model}, {engine.device}, {engine.dtype}, {engine.kernels}"


def tokenizer_of(model: str) -> Any:
    from evoke_dist.model import hub, loading  # imports torch, which most benchmarks do not need

    return loading.load_tokenizer(model, hub.fetch(model))


def token_counter(model: str) -> Callable[[str], int]:
    tokenizer = tokenizer_of(model).backend_tokenizer
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def spread(values: Sequence[float], digits: int = 1) -> str:
    """Formats repeated measurements as `median (min-max)`."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def write_to_page(page: Path, name: str, report: Report) -> None:
    """Replaces the part of a Markdown page between `<!-- name -->` and `<!-- /name -->`, or appends that part."""
    lines = [report.title, ""]
    for columns, rows in itertools.groupby(report.rows, tuple):
        table = [columns, ["---"] * len(columns), *(row.values() for row in rows)]
        lines += [*(f"| {' | '.join(map(str, cells))} |" for cells in table), ""]
    lines += [f"- {bar.name}: **{bar.value:.3g}** ({bar.verdict})" for bar in report.bars]
    if report.plotted:
        _plot(page.parent / "plots" / f"{name}.png", report)
        lines += ["", f"![{report.unit}](plots/{name}.png)"]
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    text = page.read_text() if page.exists() else "# Performance\n"
    if opening not in text:
        text += f"\n## {name}\n\n{opening}\n{closing}\n"
    section = "\n".join([opening, *lines, closing])
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(re.sub(f"{opening}.*?{closing}", lambda _: section, text, flags=re.DOTALL))


def _plot(path: Path, report: Report) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    runs = list(report.plotted.values())
    medians = [statistics.median(each) for each in runs]
    errors = [[abs(end(each) - median) for each, median in zip(runs, medians, strict=True)] for end in (min, max)]
    with figure(path, 0.9 + 0.32 * len(runs)) as axes:
        colours = ["lightgrey" if "limit" in label else "tab:blue" for label in report.plotted]
        bars = axes.barh(list(report.plotted), medians, xerr=errors, color=colours, capsize=2)
        axes.bar_label(bars, fmt="{:.3g}", padding=3)
        scale = "log" if max(medians) > 30 * min(medians) else "linear"
        axes.set(xlabel=f"{report.unit}: median and range", xscale=scale)
        axes.invert_yaxis()
