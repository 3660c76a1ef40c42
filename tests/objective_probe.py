"""Trains on preference pairs with an objective of its own, and saves the gradient of the first step."""

from collections import namedtuple

import torch
import torch.nn.functional as F

import core
from interop.logits import log_probs
from runtime.distributed import full_tensor
from tests.helpers import ListedRows, lively_model, rows_with_targets, run_settings

Answer = namedtuple("Answer", [*core.Row._fields, "reference"])
COUNTS = [5, 9, 1, 30, 12, 12, 32, 2, 7, 20]  # five pairs: two ranks cannot share them evenly
ANSWERS = ListedRows(Answer(*row, -3.5 * n) for row, n in zip(rows_with_targets(COUNTS, 32), COUNTS, strict=True))


def dpo(model, batch):
    chosen, rejected = (log_probs(model, batch).sum(1) - batch.extras["reference"]).view(-1, 2).T
    margin = 0.1 * (chosen - rejected)
    return core.Loss(-F.logsigmoid(margin).sum(), count=len(margin), metrics={"margin": margin.sum()})


def plain_dpo(model):
    """The mean loss and margin, a row at a time and from all the logits."""
    rewards = []
    for row in ANSWERS:
        logits = model(torch.tensor(row.inputs)[None])[0][0]
        rewards.append(-F.cross_entropy(logits, torch.tensor(row.targets), reduction="sum") - row.reference)
    margins = 0.1 * (torch.stack(rewards[::2]) - torch.stack(rewards[1::2]))
    return torch.log1p(torch.exp(-margins)).mean(), margins.mean()


def main(made="", lora_rank=0, **overrides):
    """`made` says how many pairs each rank makes into micro-batches itself, as in "5 0"."""
    model, gradient = lively_model(), {}
    settings = run_settings(**{"seq_len": 32, "global_tokens": 320, "grad_clip": 0, "max_steps": 2} | overrides)
    settings.rows_per_group, settings.lora_rank = 2, int(lora_rank)
    rows = rows_with_targets(COUNTS, 32) if made else ANSWERS  # the prompts lack what the objective needs
    with core.Run(model, None, rows, settings, objective=dpo) as run:

        def keep_gradient(_lr, skip):
            weights = run._parallel.model.named_parameters()
            gradient.update({name: full_tensor(w.grad).clone() for name, w in weights if w.grad is not None})

        run._optimizer.step = keep_gradient
        for _ in run:
            if made:
                counts = list(map(int, made.split()))
                pairs = range(sum(counts[: core.rank()]), sum(counts[: core.rank() + 1]))
                run.train_step([core.Batch.of([ANSWERS[2 * n], ANSWERS[2 * n + 1]]) for n in pairs])
            else:
                run.train_step()
    if core.rank() == 0:
        torch.save(gradient, "gradient.pt")
