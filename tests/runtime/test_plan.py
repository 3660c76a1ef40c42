"""How a step's rows are divided among ranks and micro-batches."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from runtime.batches import micro_batches
from runtime.plan import TrainState, plan_batches
from tests.helpers import train_config


@given(
    st.integers(1, 5), st.integers(1, 4), st.integers(1, 40), st.integers(1, 9), st.integers(1, 30),
    st.none() | st.integers(1, 3), st.floats(0.1, 2),
)  # fmt: skip
def test_a_plan_gives_each_row_to_one_rank_in_whole_groups(n_ranks, group, step_rows, fit, n_groups, batch, epochs):
    flags = {"seq_len": 2, "global_tokens": 2 * step_rows, "batch_size": batch and batch * group, "max_steps": None}
    config = dataclasses.replace(train_config(epochs=epochs, **flags), rows_per_group=group)
    plan = plan_batches(config, n_groups * group, n_ranks, fit, TrainState())
    assert batch or plan.batch_size <= max(fit, group)
    rows, seen = [core.Row([n, n], [n, n]) for n in range(plan.row_limit)], []
    for step in range(plan.steps):
        counts = set()
        for rank in range(n_ranks):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RANK", str(rank))
                patch.setenv("WORLD_SIZE", str(n_ranks))
                numbers = plan.rows_from(step * plan.step_rows)
                batches = list(micro_batches(rows, numbers, plan, torch.device("cpu"), pad=False))
            counts.add(len(batches))
            seen += [g for b in batches if not b.is_filler for g in b.inputs[:, 0].view(-1, group).tolist()]
        assert len(counts) == 1
        assert 1 <= max(counts) <= plan.grad_accum_steps
    assert sorted(seen) == [
        list(range(n * group, (n + 1) * group)) for n in range(math.ceil(round(epochs * n_groups, 6)))
    ]
