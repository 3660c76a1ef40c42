"""A run's clock, log.csv and progress bar."""

import csv
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from runtime.console import print_if_open, printable
from runtime.devices import peak_gib
from runtime.env import rank
from runtime.files import writing
from runtime.plan import Plan, TrainConfig, TrainState
from runtime.trackers import Tracker

_FIRST_COLUMNS = ("iter", "train_loss", "val_loss", "lr", "elapsed_s", "tokens", "tok_per_s", "grad_norm", "peak_gib")
_BAR_STYLE = {"bar_format": "{percentage:3.0f}%|{bar:10}| {desc}", "leave": False, "miniters": 0, "dynamic_ncols": True}


class Timer:
    """Times the run by this rank's clock. The state takes rank 0's times, so that all ranks follow one schedule."""

    def __init__(self, state: TrainState, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.step_ended_at = clock()
        self._state = state
        self._started_at = self.step_ended_at
        self._step_started_at = self.step_ended_at
        self._pause_s = 0.0

    def start(self, seconds_ago: float = 0.0) -> None:
        self._started_at = self.clock() - self._state.elapsed_s - seconds_ago
        self._pause_s = self._state.pause_s

    @property
    def elapsed_s(self) -> float:
        return self.clock() - self._started_at

    def start_step(self) -> None:
        self._step_started_at = self.clock()

    @contextmanager
    def untimed(self) -> Iterator[None]:
        started_at = self.clock()
        yield
        self._step_started_at += self.clock() - started_at

    def end_step(self) -> float:
        """Returns the step's seconds."""
        self.step_ended_at = self.clock()
        return self.step_ended_at - self._step_started_at

    def end_pause(self, was_like_the_ending: bool) -> None:
        """A longer pause counts only in part: one stall says little of the next pause."""
        seconds = self.clock() - self.step_ended_at
        if was_like_the_ending:
            self._pause_s = min(seconds, self._pause_s or math.inf)
        else:
            self._pause_s = max(self._pause_s, min(seconds, max(1.5 * self._pause_s, self.elapsed_s / 50)))

    def control_flags(self) -> dict[str, float]:
        times = {"elapsed_s": self.elapsed_s, "step_s": self.clock() - self._step_started_at, "pause_s": self._pause_s}
        return times if rank() == 0 else dict.fromkeys(times, 0.0)  # They are summed over the ranks.

    def update_state(self, stats: Mapping[str, float]) -> None:
        state = self._state
        state.elapsed_s = stats["elapsed_s"]
        state.pause_s = stats["pause_s"]
        longest = 1.5 * state.step_s if state.step_s else math.inf  # One stall says little of the next step.
        state.step_s = min(stats["step_s"], longest)


class MetricsLogger:
    """Writes log.csv and the screen. The rows travel in last.pt, so a resumed log has neither gaps nor repeats."""

    def __init__(self, config: TrainConfig, state: TrainState, timer: Timer) -> None:
        self.rows: list[dict[str, str]] = []
        self.tracker_id = ""  # The run's id at wandb, which travels with the rows
        self.peak_speed = 0.0  # The tokens a second that would be an MFU of 100%, or 0 if that is unknown
        self.is_held_back = False  # Whether log.csv is still that of a run which is being overwritten
        self._sampled: tuple[int, Mapping[str, float]] | None = None
        self._config = config
        self._device = torch.device(config.device)
        self._state = state
        self._timer = timer
        self._path = Path(config.out, "log.csv")
        self._columns = dict.fromkeys(_FIRST_COLUMNS)
        self._n_written = 0
        self._tracker: Tracker | None = None
        is_watched = rank() == 0 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self._has_bar = is_watched and find_spec("tqdm") is not None  # Training needs only torch and numpy.
        self._bar: Any = None

    def describe_step(self, n_tokens: int, metrics: Mapping[str, float]) -> None:
        self._sampled = n_tokens, metrics

    def log_step(
        self, stats: Mapping[str, float], lr: float, n_tokens: int, plan: Plan, time_progress: float, is_due: bool
    ) -> None:
        state = self._state
        n_tokens, sampled = self._sampled or (n_tokens, {})
        self._sampled = None
        speed = n_tokens / self._timer.end_step()
        mfu = speed / self.peak_speed if self.peak_speed else None
        if stats["skipped"] and state.bad_steps and stats["count"]:
            self.say(f"step {state.step} is skipped: its loss or gradient is not finite")
        line = self._progress_line(stats, speed, mfu, plan)
        if self._has_bar:
            self._draw_bar(min(1.0, max(state.step / plan.steps, time_progress)), line)
        if not is_due and state.step > 1:
            return

        own = {}  # The objective's metrics
        if not stats["skipped"]:
            own = {name: total / stats["count"] for name, total in stats.items() if name.startswith("train/")}
            self.add({"train_loss": stats["loss"], "grad_norm": stats["grad_norm"], **own})
        self.add({"lr": lr, "tok_per_s": round(speed), "peak_gib": peak_gib(self._device), "mfu": mfu})
        if not self._has_bar:
            self.say(f"{line}  lr {lr:.2e}" + "".join(f"  {name} {value:.4g}" for name, value in own.items()))
        if sampled:
            self.add({f"train/{name}": value for name, value in sampled.items()})
            self.say(f"step {state.step}" + "".join(f"  {name} {value:.3g}" for name, value in sampled.items()))

    def _progress_line(self, stats: Mapping[str, float], speed: float, mfu: float | None, plan: Plan) -> str:
        state = self._state
        step = f"{state.step}/{plan.steps}" if plan.steps < math.inf else state.step
        loss = "none" if stats["skipped"] else f"{stats['loss']:.4f}"
        pace = f"{speed:,.0f} tok/s  MFU {mfu:.0%}" if mfu else f"{speed:,.0f} tok/s"
        left = timedelta(seconds=round(plan.seconds_left(state, state.step_s)))
        return f"step {step}  loss {loss}  {pace}  ETA {left}"

    def add(self, values: Mapping[str, float | None]) -> None:
        """Adds them to the row of the present step."""
        cells = {"iter": str(self._state.step)}
        if not self.rows or self.rows[-1]["iter"] != cells["iter"]:
            self.rows.append({})
        elif self._n_written == len(self.rows):
            self._n_written = 0  # The file has an older form of this row.
        position = {"elapsed_s": round(self._timer.elapsed_s, 2), "tokens": self._state.rows * self._config.seq_len}
        for name, value in {**values, **position}.items():
            if isinstance(value, int):
                cells[_column_name(name)] = f"{value:d}"
            elif value is not None:
                cells[_column_name(name)] = f"{value:.6f}" if "loss" in name else f"{value:.6g}"
        self.rows[-1] |= cells
        if self._tracker:
            self._tracker.send(cells)

    def history(self, column: str, since: int = 0) -> list[float]:
        rows = (row for row in self.rows if int(row["iter"]) >= since)
        return [float(cell) for row in rows if (cell := row.get(_column_name(column)))]

    def before_training(self, column: str) -> float | None:
        cell = self.rows[0].get(_column_name(column)) if self.rows and self.rows[0]["iter"] == "0" else None
        return float(cell) if cell else None

    def flush(self) -> None:
        """Appends the new rows, or writes the file anew if they bring new columns."""
        if rank() > 0 or self.is_held_back or self._n_written == len(self.rows):
            return
        names = dict.fromkeys(name for row in self.rows[self._n_written :] for name in row)
        if names.keys() - self._columns.keys():
            self._columns |= names
            self._n_written = 0
        mode = "a" if self._n_written else "w"
        with writing(self._path), self._path.open(mode, newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            if not self._n_written:
                writer.writeheader()
            writer.writerows(self.rows[self._n_written :])
        self._n_written = len(self.rows)

    def start_tracker(self, settings: Mapping[str, Any]) -> None:
        """A tracker is offered every row from the first, so it may also join a run halfway, or on another machine."""
        name = self._config.tracker
        if name not in ("tensorboard", "wandb") or rank() > 0:
            return
        if name == "wandb":
            self.tracker_id = os.environ.get("WANDB_RUN_ID") or self.tracker_id or os.urandom(6).hex()
        self._tracker = Tracker(name, self._path.parent, self.tracker_id, settings)
        for row in self.rows:
            self._tracker.send(row)

    def say(self, text: str) -> None:
        if rank() == 0:
            print_if_open(f"{printable(text)}\n")

    def _draw_bar(self, share: float, text: str) -> None:
        from tqdm import tqdm

        with suppress(OSError):  # The terminal may have hung up.
            if self._bar is None:
                self._bar = tqdm(desc=text, initial=share, total=1, file=sys.stdout, **_BAR_STYLE)
            self._bar.set_description_str(text, refresh=False)
            self._bar.n = share
            self._bar.update(0)  # It redraws at most ten times a second.

    def erase_bar(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
            self._bar = None

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()


def as_loss(name: str, value: float) -> float:
    """Negates a metric that is better when it is higher, as all are but losses and bits per byte."""
    is_loss = name.endswith(("loss", "bpb")) or name.startswith("val_loss/")
    return value if is_loss else -value


def is_clearly_below(loss: float, logged: float) -> bool:
    """The log is rounded."""
    return loss < logged and not math.isclose(loss, logged, rel_tol=1e-5, abs_tol=1e-6)


def _column_name(name: str) -> str:
    """Names come from data, and a spreadsheet must find in them neither a new line nor a cell that is a formula."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|(?:^|(?<=[;,]))[ \"]*[=+\-@]", "_", name)
