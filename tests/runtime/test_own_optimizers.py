"""`Run(..., optimizer=...)`, against a plain loop and an uninterrupted run."""

import math

import numpy as np
import pytest
import torch

import core
from tests import optimizer_probe
from tests.helpers import assert_same_weights, column, lively_model, load, read_log
from tests.optimizer_probe import MAKERS, ROWS, train
from tests.processes import Job, at, signalled


def test_it_follows_the_schedule_as_in_a_plain_loop():
    model, plain = lively_model(), lively_model()
    train(model, MAKERS["groups"](model))
    optimizer = MAKERS["groups"](plain)
    factors = [0.5, 1, *(math.cos(math.pi * step / 8) ** 2 for step in range(4))]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[min(step, 5)])
    for step in range(6):
        batch = core.Batch.of([ROWS[2 * step], ROWS[2 * step + 1]])
        plain(batch.inputs, batch.targets)[1].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("kind", "flags"), [*((kind, {}) for kind in MAKERS), ("SGD", {"lora_rank": 2})])
def test_it_resumes_bit_for_bit(kind, flags):
    optimizer_probe.main(kind, out="whole", **flags)
    for stop_at in (2, 3, 0):
        optimizer_probe.main(kind, stop_at, **flags)
    assert_same_weights("whole/last.pt", "out/last.pt")


@pytest.mark.parametrize("shard", [False, True])
def test_on_two_ranks_it_resumes_after_a_signal_there_or_on_one(shard):
    Job("tests.optimizer_probe", 2, kind="groups", shard=shard, out="whole").wait()
    Job("tests.optimizer_probe", 2, at("stepping", 3, signalled(15)), kind="groups", shard=shard).wait(143)
    optimizer_probe.main("groups", resume_from="out", out="alone")
    Job("tests.optimizer_probe", 2, kind="groups", shard=shard).wait()
    assert_same_weights("whole/last.pt", "out/last.pt")
    assert_same_weights("whole/last.pt", "alone/last.pt", 2e-4)


def test_a_step_that_is_not_finite_changes_neither_weights_nor_state():
    def objective(model, batch):
        return core.Loss(model.loss(batch) * (math.nan if run.step == 1 else 1), len(batch.target_ids))

    seen, settings = [], optimizer_probe.settings_for(max_steps=3)
    with core.Run(lively_model(), None, ROWS, settings, objective=objective, optimizer=MAKERS["groups"]) as run:
        for _ in run:
            run.train_step()
            tensors = run.model.state_dict(), run._optimizer.state_dict()["state"]
            seen.append(torch.utils._pytree.tree_map(lambda tensor: tensor.tolist(), tensors))
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (MAKERS["SGD"], MAKERS["NAdam"], "began with SGD"),
        (MAKERS["SGD"], None, "differs in optimizer"),
        (None, MAKERS["SGD"], "differs in optimizer"),
        (MAKERS["SGD"], lambda model: torch.optim.SGD([*model.parameters()][::-1]), "its groups must stay"),
    ],
)
def test_a_run_does_not_resume_with_another_optimizer(first, second, message):
    train(lively_model(), first, stop_at=2)
    with pytest.raises(core.UserError, match=message):
        train(lively_model(), second)
    assert load()["step"] == 2


def test_a_weight_that_it_would_not_train_is_named():
    model = lively_model()
    with pytest.raises(core.UserError, match=r"lacks the weight embed_tokens\.weight"):
        train(model, torch.optim.SGD(model.layers.parameters()))
    with pytest.raises(core.UserError, match="a function from the model"):
        train(model, torch.optim.SGD(model.parameters()), lora_rank=2)
    with pytest.raises(core.UserError, match="add it to the model"):
        train(lively_model(), lambda model: torch.optim.SGD([*model.parameters(), torch.ones(1, requires_grad=True)]))


def test_the_log_shows_the_learning_rate_that_it_gets():
    train(lively_model(), lambda model: torch.optim.SGD(model.parameters(), lr=0.3))
    assert column(read_log(), "lr")[:2] == [0.15, 0.3]


def test_state_that_last_pt_could_not_give_back_is_refused_at_the_first_step():
    class Counting(torch.optim.SGD):
        def step(self):
            self.state["count"] = np.float64(len(steps))
            steps.append(True)

    steps = []
    with pytest.raises(core.UserError, match=r"cannot hold the optimizer's .*float64"):
        train(lively_model(), lambda model: Counting(model.parameters()))
    assert len(steps) == 1
