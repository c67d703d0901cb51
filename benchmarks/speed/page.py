"""The results as the table and the plot of docs/performance.md."""

import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.racing import Line

DOCS = Path(__file__).absolute().parents[2] / "docs"
HEADER = "| Case | Compared | Medians | Result (range) | Target |\n|---|---|---|---|---|"


def row(line: Line) -> str:
    median, digits = statistics.median(line.ratios), int(max(line.ratios) < 10) + 1
    spread = f" ({min(line.ratios):.{digits}f} to {max(line.ratios):.{digits}f})" if len(line.ratios) > 1 else ""
    target = f"{'≤' if line.at_most else '≥'} {line.target:g}{'' if line.met else ', **missed**'}"
    return f"| {line.case} | {line.compared} | {line.values} | {median:.{digits}f}{spread} | {target} |"


def write_page(lines: list[Line], machine: str) -> None:
    page, table = DOCS / "performance.md", "\n".join([f"{machine}\n", HEADER, *map(row, lines)])
    marked = r"(?s)(<!-- benchmarks.speed -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(marked, lambda found: f"{found[1]}{table}\n{found[2]}", page.read_text()))
    plot([line for line in lines if line.target > 1 and not line.at_most], DOCS / "images/speed.png")


def plot(lines: list[Line], path: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.45 * len(lines)), layout="constrained")
    axes, places = figure.subplots(), range(len(lines), 0, -1)
    medians = [statistics.median(line.ratios) for line in lines]
    axes.hlines(places, [min(line.ratios) for line in lines], [max(line.ratios) for line in lines], label="range")
    axes.plot(medians, places, "o", label="median")
    axes.plot([line.target for line in lines], places, "k|", markersize=14, label="target")
    axes.set_yticks(places, [f"{line.case}\n{line.compared}" for line in lines], fontsize=8)
    axes.set(xscale="log", xlabel="times as fast", xlim=(1, None))
    axes.set_xticks([1, 2, 3, 5, 10, 20, 50], ["1", "2", "3", "5", "10", "20", "50"])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
