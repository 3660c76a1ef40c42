"""The log, the progress bar and MFU."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import core
from bench.patching import patch_everywhere
from tests.helpers import column, lively_model, read_log, rows_with_targets, train
from tests.runtime.helpers import Parts


def test_metrics_are_means_and_are_timed_by_the_given_clock(capsys):
    parts, stats = Parts(), {"skipped": False, "loss": 2.0, "grad_norm": 1.0, "count": 4, "train/margin": 1.0}
    parts.now, parts.state.step, parts.state.step_s = 12.5, 10, 2.0
    parts.metrics.log_step(stats, 0.01, 8000, parts.schedule.plan, time_progress=0, is_due=True)
    Path("out").mkdir()
    parts.metrics.flush()
    assert [column(read_log(), name) for name in ("elapsed_s", "train/margin")] == [[12.5], [0.25]]
    assert "step 10/100  loss 2.0000  640 tok/s  ETA 0:03:00  lr 1.00e-02  train/margin 0.25" in capsys.readouterr().out


def test_a_notebook_gets_a_progress_bar(tokens, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", core)
    train(tokens, max_steps=2, prime=False)
    assert re.search(r"\r 50%\|\S{5} {5}\| step 1/2  loss 4\.1", capsys.readouterr().out)


def test_the_flops_that_mfu_counts_are_those_of_the_matmuls():
    model, batch = lively_model(n_embd=128, d_ff=256), core.Batch.of(rows_with_targets([128, 128]))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.loss(batch).backward()
    assert 256 * model.flops_per_token(128) == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize(
    ("card", "tflops"), [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("Tesla T4", 65), ("NVIDIA L40", 0)]
)
def test_mfu_is_logged_on_a_known_card(tokens, monkeypatch, card, tflops):
    patch_everywhere("device_name", lambda _: card, monkeypatch.setattr)
    log = train(tokens, max_steps=2)
    per_token = core.load_checkpoint("out").model.flops_per_token(16)
    expected = [speed * per_token / (tflops * 1e12) for speed in column(log, "tok_per_s") if tflops]
    assert column(log, "mfu") == pytest.approx(expected, rel=0.02)
