"""Draws the losses, the losses by source, the rate and the speed of one run or several, also while they go on.

python -m tools.plot out out/cpt --out=curves.png
"""

import math
import re
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import numpy as np

import core
from core import UserError
from loaders.readers import Record, csv_records

out: str = "plot.png"  # the picture to write: .png, .svg or .pdf
x: Literal["steps", "tokens", "minutes"] = "steps"  # what runs along the bottom: steps, tokens or minutes

_X_COLUMNS = {"steps": ("iter", 1), "tokens": ("tokens", 1), "minutes": ("elapsed_s", 60)}
_TITLES = {
    "loss": "Loss: training (thin) and validation (dots)",
    "sources": "Validation loss by source",
    "lr": "Learning rate",
    "tok_per_s": "Tokens a second",
}
_Curves = dict[str, np.ndarray]  # by column of log.csv: its x values, and its y values


def main(*runs: str | Path, **overrides: Any) -> None:
    """Draws these folders, or their log.csv, with the settings above. Keyword arguments override those."""
    settings = core.read_settings(__name__, overrides, machine=())
    picture = Path(settings.out)
    if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out={picture} is no name for a picture: end it in .png, .svg or .pdf.")
    figure = _draw({str(run): _read_curves(Path(run), settings.x) for run in runs or ["out"]}, settings.x)
    with core.write_atomically(picture) as file:
        figure.savefig(file, format=picture.suffix[1:].lower(), dpi=110)
    core.say(f"Wrote {picture}.")


def _read_curves(run: Path, x_name: str) -> _Curves:
    path, (x_column, x_unit) = run / "log.csv" if run.is_dir() else run, _X_COLUMNS[x_name]
    if not path.is_file():
        raise UserError(f"there is no log at {path}: name the folder of a run that has taken a step.")
    points = defaultdict(list)
    for record in csv_records(path):
        if record.fault or x_column not in record.columns:
            problem = record.fault or f"no column {x_column!r}"
            raise UserError(f"{path}, {record.place}: {problem}: is it a log.csv as a run wrote it?")
        for name in filter(re.compile("train_loss|val_loss(/.*)?|lr|tok_per_s").fullmatch, record.columns):
            point = _number(record, x_column) / x_unit, _number(record, name)
            if math.isfinite(sum(point)):
                points[name].append(point)
    if not points.keys() & {"train_loss", "val_loss"}:
        raise UserError(f"{path} holds no losses yet: wait for the first step, or name another log.")
    return {name: np.array(pairs).T for name, pairs in points.items()}


def _number(record: Record, name: str) -> float:
    """Also as a spreadsheet saves it: a count may have its thousands marked, and any other number a decimal comma."""
    cell = record.columns[name].strip()
    if name in ("iter", "tokens", "tok_per_s") and re.fullmatch(r"\d{1,3}([,.\s]\d{3})+", cell):
        cell = re.sub(r"\D", "", cell)
    try:
        return float(cell.replace(",", ".") or "nan")
    except ValueError:
        raise UserError(f"{record.origin}, {record.place}: {name} is {cell[:40]!r}, not a number: mend it.") from None


def _thinned(curve: np.ndarray) -> np.ndarray:
    """The means of neighbouring points, where there are so many that noise would hide the trend."""
    return np.stack([part.mean(1) for part in np.array_split(curve, min(400, curve.shape[1]), axis=1)], axis=1)


def _draw(runs: dict[str, _Curves], x_name: str) -> Any:
    with core.needs("a plot", "install the matplotlib extra (pip install matplotlib)"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    by_source = [(run, name) for run, curves in runs.items() for name in curves if name.startswith("val_loss/")]
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    panels = figure.subplot_mosaic([["loss", "sources" if by_source else "loss"], ["lr", "tok_per_s"]])
    colours = {run: f"C{number}" for number, run in enumerate(runs)}
    for run, curves in runs.items():
        label = run.replace("$", r"\$")  # two would make a formula
        panels["loss"].plot(*curves.get("val_loss", ([], [])), "o-", color=colours[run], markersize=4, label=label)
        for name, panel, width in (("train_loss", "loss", 0.6), ("lr", "lr", 1.5), ("tok_per_s", "tok_per_s", 1.5)):
            if name in curves:
                style = "-" if curves[name].shape[1] > 1 else "."
                panels[panel].plot(*_thinned(curves[name]), style, color=colours[run], linewidth=width)
    for number, ((run, name), marker) in enumerate(zip(by_source, cycle("osv^DP*X"), strict=False)):
        label = (f"{run}: " * (len(runs) > 1) + name.removeprefix("val_loss/")).replace("$", r"\$")
        colour = f"C{len(runs) + number}"  # none of the runs' own. Hollow marks show curves that coincide.
        panels["sources"].plot(*runs[run][name], marker=marker, fillstyle="none", color=colour, label=label)
    for name, axes in panels.items():
        axes.set(title=_TITLES[name], xlabel=x_name)
        axes.grid(alpha=0.3)
        if x_name != "minutes":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.locator_params("x", integer=True)
        if name in ("loss", "sources"):
            axes.legend(fontsize="small")
        else:
            axes.set_ylim(0, 1.1 * max(axes.dataLim.y1, 1e-12))
    return figure


if __name__ == "__main__":
    core.run_script(main)
