"""What each line's generator makes, side by side."""

from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from fedminimax.errors import InputError
from fedminimax.experiments.reports.curves import clipped
from fedminimax.experiments.reports.lines import Panel
from fedminimax.experiments.reports.tables import figure as shown
from fedminimax.runs.storage.logged import SAMPLES, Run
from fedminimax.utils.outputs import named


def picture(panel: Panel) -> Figure | None:
    """Each line's last grid on its first seed, so that no seed is picked for its looks."""
    grids: dict[str, tuple[Run, Path]] = {}
    for line in panel.lines:
        chosen = panel.chosen(line)
        run = (chosen.finished or chosen.runs)[0]
        if files := named(run.folder, SAMPLES):
            grids[line.label] = run, files[-1]
    if not grids:
        return None
    columns = min(4, len(grids))
    rows = -(-len(grids) // columns)
    figure = Figure(figsize=(2.8 * columns, 3.2 * rows), layout="constrained")
    for place, (label, (run, file)) in enumerate(grids.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        try:
            with Image.open(file) as image:
                axes.imshow(image.convert("RGB"), interpolation="nearest")
        except OSError:
            raise InputError(f"{file} is not a whole picture. Remove it.") from None
        state = f", {run.condition}" * (run.condition != "finished")
        axes.set_title(f"{clipped(label)}\n{panel.metric} {shown(run.final(panel.metric))}{state}", fontsize="small")
        axes.set_axis_off()
    return figure
