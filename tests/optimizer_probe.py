"""Trains with one of torch's optimizers."""

from functools import partial

import torch

import core
from tests.helpers import lively_model, rows_with_targets, run_settings

ROWS = rows_with_targets([32, 9, 20, 5, 31, 17], 32)


def in_two_groups(model):
    matrices, norms = ([w for w in model.parameters() if w.ndim == n] for n in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": norms, "lr": 0.03, "weight_decay": 0}], lr=0.01)


def plain(kind, model, **options):
    return getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)


MAKERS = {
    "groups": in_two_groups,
    "SGD": partial(plain, "SGD", momentum=0.9),
    **{kind: partial(plain, kind) for kind in ("Adagrad", "NAdam", "Adafactor")},
}


def settings_for(**overrides):
    ours = {"seq_len": 32, "global_tokens": 64, "lr": 0.01, "warmup_steps": 2, "max_steps": 6, "log_every": 1}
    return run_settings(**ours | {"schedule": "cosine", "min_lr": 0} | overrides)


def train(model, optimizer, stop_at=0, lora_rank=0, **overrides):
    settings = settings_for(**overrides)
    settings.lora_rank = lora_rank
    with core.Run(model, None, ROWS, settings, optimizer=optimizer) as run:
        for step in run:
            run.train_step()
            if step == stop_at:
                break


def main(kind, stop_at=0, **overrides):
    train(lively_model(), MAKERS[kind], int(stop_at), **overrides)
