"""Takes one step on rows with very different numbers of targets, and saves the gradient."""

import torch

import core
from tests.helpers import lively_model, rows_with_targets, run_settings

COUNTS = [1, 0, 3, 0, 40, 0, 100, 0]  # the second of two ranks gets no targets at all


def main(**overrides):
    model, gradient = lively_model(), {}
    settings = run_settings(**{"seq_len": 128, "global_tokens": 1024, "grad_clip": 0} | overrides)
    with core.Run(model, None, rows_with_targets(COUNTS), settings) as run:

        def keep_gradient(_rate, skip):
            gradient.update({name: weight.grad.clone() for name, weight in model.named_parameters()})

        run._optimizer.step = keep_gradient
        for _ in run:
            run.train_step()
    if core.rank() == 0:
        torch.save(gradient, "gradient.pt")
