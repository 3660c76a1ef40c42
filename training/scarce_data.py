"""The scaling rule's terms for data that is read many times. bench/README.md has the measurements behind them.

A model that can learn its data by heart does so within a few epochs. What keeps it learning the language instead is a
small vocabulary, weights that forget within an epoch or two, and text that is other tokens in every epoch.
"""

import math
from typing import NamedTuple

import core
from core import Settings
from runtime.resume import Resume

MOST_WEIGHTS_PER_TOKEN = 48  # of unique data
EPOCHS_FOR_A_LARGER_SIZE = 20  # With so many it beats the next smaller, even if it gets few tokens for each weight.
_UNREGULARISED_EPOCHS = 4.0


class Repeats(NamedTuple):
    """How a run repeats its data, where no setting says so. last.pt keeps these."""

    default_epochs: float  # if no budget is given
    timed_epochs: float | None  # the most, if the budget is only a time limit
    recuts: bool = True  # Whether each epoch's rows begin at other tokens


def repeats_of(settings: Settings, weights_per_token: float, resume: Resume) -> Repeats:
    """Past these epochs a model has all but stopped gaining, and a larger one stops sooner."""
    if resume.defaults.keys() >= set(Repeats._fields):
        return Repeats(*(resume.defaults[name] for name in Repeats._fields))
    if not is_regularised(settings):
        return Repeats(_UNREGULARISED_EPOCHS, None)
    epochs = round(min(64, max(12, 80 / weights_per_token**0.5))) / reads_per_epoch(settings)
    return Repeats(epochs, epochs)


def is_regularised(settings: Settings) -> bool:
    """The rule knows only new models of ours, under Muon."""
    return settings.optimizer == "muon" and not (settings.base or settings.model)


def reads_per_epoch(settings: Settings) -> float:
    """Rows that overlap read each token several times."""
    return max(1.0, settings.seq_len / (settings.stride or math.inf)) if settings.seq_len else 1.0


def most_ids(data_tokens: float) -> int:
    """The root of the text's bytes. In a larger vocabulary, most tokens would be too rare to learn but by heart.

    Below 1,024 ids, BPE dropout has too little to split.
    """
    n_bytes = min(max(4 * data_tokens, 2**20), 2**40)
    return 2 ** round(math.log2(n_bytes) / 2)


def shrink_per_epoch(epochs: float, weights_per_token: float) -> float:
    """What weight decay should take in an epoch, as a multiple of the plentiful rule's factor for the step's size."""
    return 2 * weights_per_token**0.25 * min(1.0, max(0.0, epochs - 1) / 4)


def dropout_rate(epochs: float, weights_per_token: float) -> float:
    """Decay alone is enough for some 6 epochs at a weight for each token, and for fewer at more weights."""
    excess = epochs * weights_per_token**0.5 / 6
    if epochs < 2 or excess < 1.25:
        return 0.0
    return round(min(0.3, 0.12 * math.log(excess)), 2)


def explain_early_end(settings: Settings, run: core.Run) -> None:
    if settings.time_limit_min and "epochs" in settings.unset and run.state.rows >= run.plan.row_limit:
        run.say(
            f"It ended before its time limit, as more than {settings.epochs:.3g} epochs would gain this model little. "
            "More data would help; --epochs sets another limit."
        )
