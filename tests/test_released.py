"""The released commit's recipes and runs, out of git history, with today's code."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pretrain
from tests.helpers import CPU, ROOT, column, read_log, run

RELEASED = "f9b6cbf"
FLAGS = CPU | {"n_layer": 1, "n_embd": 32, "seq_len": 16, "vocab_size": 64, "schedule": "constant", "log_every": 1}


def released(name, folder):
    shown = subprocess.run(["git", "show", f"{RELEASED}:{name}"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("this copy has no git history")
    Path(folder).mkdir(exist_ok=True)
    Path(folder, name).write_bytes(shown.stdout)


def test_its_run_resumes_under_its_own_defaults_and_its_recipe_runs_on_our_core():
    np.save("ids.npy", np.random.default_rng(0).integers(1, 3, 20_000).cumsum() % 64)
    for name, folder in (("core.py", "old"), ("pretrain.py", "old"), ("pretrain.py", "mixed")):
        released(name, folder)
    shutil.copy(ROOT / "core.py", "mixed")
    flags = FLAGS | {"data": Path("ids.npy").resolve(), "tokens": 10**6}
    calls = (
        "import pretrain\nfor out, steps in (('whole', 9), ('third', 3)): pretrain.main(out=out, max_steps=steps, **{})"
    )
    for folder in ("old", "mixed"):
        run([sys.executable, "-c", calls.format({name: str(value) for name, value in flags.items()})], cwd=folder)
    for steps in (6, 9):  # the second time from a last.pt of today's
        pretrain.main(out="old/third", max_steps=steps, **flags)
    for out in ("old/third", "mixed/whole"):
        for name in ("train_loss", "lr", "tokens"):
            assert column(read_log(out), name) == pytest.approx(column(read_log("old/whole"), name), abs=1e-4)
