"""What was stored in each released format still opens. Never make these files again: add a folder for a new version."""

import shutil
from pathlib import Path

import pytest
import torch

import core
import pretrain
import sft
from tests.helpers import CPU, ROOT, column, read_log, sampled, write_jsonl

FLAGS = CPU | {"n_layer": 1, "n_embd": 16, "n_head": 2, "seq_len": 16, "global_tokens": 64, "schedule": "constant"}


def test_a_run_in_format_1_samples_and_resumes(capsys):
    stored = Path(shutil.copytree(ROOT / "tests/checkpoints/format_1", "stored"))
    (got,) = sampled(capsys, ckpt=stored / "best.pt", prompt="the cat", temperature=0, max_new_tokens=6)
    assert got["text"] == " ran ran ran ran ran ran"
    pretrain.main(data=stored, resume_from=stored, max_steps=40, eval_every=20, **FLAGS)
    assert "resuming at step 20" in capsys.readouterr().out
    uninterrupted = [2.993, 2.5907, 2.307, 2.3052]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=1e-3)


def test_a_primed_run_goes_on_with_the_optimizer_that_it_was_stored_with():
    stored = ROOT / "tests/checkpoints"
    pretrain.main(data=stored / "format_1", resume_from=stored / "format_1_primed", max_steps=40, **FLAGS)
    uninterrupted = [2.311044, 2.327118, 2.296424, 2.302303]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=5e-5)


def test_a_run_in_format_2_goes_on_with_the_step_and_the_optimizer_that_the_scaling_rule_gave_it(monkeypatch):
    monkeypatch.setattr(pretrain, "_between", lambda *given: 0.5)  # as if a later release had another rule
    stored, flags = ROOT / "tests/checkpoints", FLAGS | {"global_tokens": None, "eval_every": 10}
    pretrain.main(data=stored / "format_1", resume_from=stored / "format_2", max_steps=40, **flags)
    uninterrupted = [2.288722, 2.267398, 2.31719, 2.234738, 2.342274]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=5e-5)


def test_a_lora_run_in_format_3_finds_its_base_and_goes_on_with_its_stored_settings_and_rows():
    shutil.copytree(ROOT / "tests/checkpoints/format_3", "out")
    shutil.copy(ROOT / "tests/checkpoints/format_1/best.pt", "base.pt")
    write_jsonl("a.jsonl", [{"prompt": f"the cat {n}", "response": "a dog ran"} for n in range(20)])
    logits = core.load_checkpoint("out/last.pt").model(torch.tensor([[1, 270, 2]]))[0]
    assert logits[0, -1, :3].tolist() == pytest.approx([0.99168, -0.91335, 2.1243], abs=1e-4)
    sft.main(out="out", max_steps=8)
    uninterrupted = [3.097037, 2.701818, 2.675826]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=5e-5)
