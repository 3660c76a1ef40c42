"""Takes a sharded step, and writes down what this rank holds."""

from functools import partial

import torch

import core
from tests.helpers import lively_model, rows_with_targets, run_settings


def main():
    model, settings = lively_model(), run_settings(seq_len=128, global_tokens=256, shard=True, optimizer="adamw")
    with core.Run(model, None, rows_with_targets([99, 99]), settings) as run:
        for _ in run:
            run.train_step()
        state = [tensor for own in run._optimizer.state.values() for tensor in own.values() if tensor.ndim]
        held = {
            "weights": sum(weight.to_local().numel() for weight in run._parallel.model.parameters()),
            "state": sum(tensor.to_local().numel() for tensor in state),
        }
        assert all(weight.untyped_storage().nbytes() == 4 for weight in model.parameters())
    torch.save(held | {"model": dict(model.state_dict())}, f"rank_{core.rank()}.pt")


def _use_backend(name):
    torch.compile = partial(torch.compile, backend="aot_eager" if name == "sound" else lambda *_: 1 / 0)


def with_compiler(name):
    """A plant: the compiler traces both passes and generates no code, or it fails."""
    return partial(_use_backend, name)
