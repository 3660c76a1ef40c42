"""Test data and helpers for the subjects in this folder."""

from pathlib import Path

import core
from tests.helpers import TINY, lively_model, optimizer_for, train_config

FLAGS = TINY | {"data": "tokens", "vocab_size": 64, "max_steps": 4}

OWN_MODEL = """
import torch

class Bigram(torch.nn.Embedding):
    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        return {logits}, torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

def get_model(config):
    return Bigram(64, 64)
"""

TRUNK = {"schedule": "constant", "lr": 0.01}


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def crash(_):
    raise ConnectionError


class Parts:
    def __init__(self, **flags):
        self.now, self.state, self.model = 0.0, core.TrainState(), lively_model()
        self.config = train_config(max_steps=100, **flags)
        self.schedule = core.Schedule(self.config, core.plan_batches(self.config, 999, 1, 1, self.state), self.state)
        self.timer = core.Timer(self.state, lambda: self.now)
        self.metrics = core.MetricsLogger(self.config, self.timer)
        self.parallel = core.ParallelModel(self.model, core.cross_entropy, self.config)

    def checkpointer(self):
        checkpointer = core.Checkpointer(core.RunFolder(self.config, {}), self.parallel, None, self.metrics, {}, False)
        checkpointer.start(optimizer_for(self.model), checkpointer.open(), self.schedule)
        return checkpointer
