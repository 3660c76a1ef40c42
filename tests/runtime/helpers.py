"""Test data and helpers for the subjects in this folder."""

from pathlib import Path

import core
from runtime.metrics import MetricsLogger, Timer
from runtime.parallel import ParallelModel
from runtime.plan import TrainState, plan_batches
from runtime.run_folder import RunFolder
from runtime.saving import Checkpointer
from runtime.trainable import cross_entropy
from tests.helpers import TINY, lively_model, optimizer_for, run_settings, train_config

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
        self.now, self.state, self.model = 0.0, TrainState(), lively_model()
        self.config = train_config(max_steps=100, **flags)
        self.schedule = core.Schedule(self.config, plan_batches(self.config, 999, 1, 1, self.state), self.state)
        self.timer = Timer(self.state, lambda: self.now)
        self.metrics = MetricsLogger(self.config, self.state, self.timer)
        self.parallel = ParallelModel(self.model, cross_entropy, self.config)

    def checkpointer(self):
        folder = RunFolder(self.config, {})
        checkpointer = Checkpointer(folder, self.parallel, None, self.state, self.timer, self.metrics, {})
        checkpointer.open(core.find_resume(run_settings()))
        checkpointer.start(optimizer_for(self.model), self.schedule.plan, is_over=False)
        return checkpointer
