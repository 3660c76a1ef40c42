"""`make bench-gpu`, rehearsed on the CPU. No test looks at a time."""

import os
import time
from pathlib import Path

import pytest
import torch

import core
from bench.gpu import stage as stages
from bench.gpu.__main__ import _STAGES, main
from bench.gpu.meter import covered


@pytest.mark.soak
def test_every_stage_runs_and_the_report_gathers_them(tmp_path):
    first, *rest = _STAGES
    for chosen in ("|".join(rest), first):
        main(quick=True, device="cpu", out=tmp_path, stages=chosen)
    report = Path("quick/report.md").read_text(encoding="utf-8")
    assert [line[4:].lower() for line in report.splitlines() if line.startswith("### ")] == list(_STAGES)
    rows = {cells[1].strip(): cells[2:] for line in report.splitlines() if len(cells := line.split("|")) > 2}
    assert {"FSDP2 on 1", "transformers, gpt2, compiled", "1b", "stockpot, without the CUDA graph"} <= rows.keys()
    assert "resumed at step" in rows["torchrun, killed and resumed"][0]
    assert [int(rows[name][0].replace(",", "")) for name in ("half the step", "the rule")] == [512, 1024]
    assert float(rows["twice the lr"][1]) == pytest.approx(2 * float(rows["the rule"][1]), rel=0.1)
    assert " met." not in report  # a rehearsal meets no target


def works():
    return {"answer": 42}


def raises():
    raise KeyError("a bug")


def hangs():
    Path("pid").write_text(str(os.getpid()))
    time.sleep(600)


def test_a_stage_continues_past_a_failure_and_ends_in_its_time(tmp_path):
    stage = stages.Stage("trial", tmp_path, torch.device("cpu"), core.Settings(quick=False, gsm8k=""))
    results = stage.run({"broken": stages.Job(raises, {}), "sound": stages.Job(works, {})})
    assert (list(results), results["sound"]["answer"]) == (["sound"], 42)
    stage._deadline = time.monotonic() + 3
    assert stage.run({"endless": stages.Job(hangs, {}), "late": stages.Job(works, {})}) == {}
    assert ["a bug" in stage.failures[0], "ended" in stage.failures[1], "began" in stage.failures[2]] == [True] * 3
    assert not any(Path("/proc", pid.read_text()).exists() for pid in Path("trial").glob("*/pid"))


@pytest.mark.parametrize(("flags", "message"), [({}, "give --quick"), ({"stages": "sped"}, "no stage 'sped'")])
def test_mistakes_are_refused(flags, message):
    with pytest.raises(core.UserError, match=message):
        main(device="cpu", **flags)


def test_kernels_that_overlap_count_once_as_busy_time():
    assert covered([(5, 9), (0, 2), (1, 3), (6, 7)]) == 7
