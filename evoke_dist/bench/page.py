"""Writes reports into a Markdown page, each between its own marks, and leaves the rest of the page as it is."""

import itertools
import re
import statistics
from pathlib import Path

from evoke_dist.bench.report import Report, figure


def write(page: Path, name: str, report: Report) -> None:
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
        axes.bar_label(
            axes.barh(list(report.plotted), medians, xerr=errors, color=colours, capsize=2), fmt="{:.3g}", padding=3
        )
        axes.set(
            xlabel=f"{report.unit}: median and range", xscale="log" if max(medians) > 30 * min(medians) else "linear"
        )
        axes.invert_yaxis()
