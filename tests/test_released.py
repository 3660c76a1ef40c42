"""The released commit, out of git history, beside today's code: its losses, its recipes and its stored runs."""

import ast
import importlib
import io
import shutil
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import core
import cpt
from tests.helpers import (
    CPU,
    ROOT,
    TINY,
    assert_same_logits,
    column,
    hf_folder,
    open_model,
    prose,
    read_log,
    sampled,
    some_ids,
    untimed,
    write_jsonl,
)
from tests.processes import Job, imports_from
from tools import bundle, export

RELEASED = "f9b6cbf"
RECIPES = ["pretrain", "cpt", "sft", "finetune_mix"]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the whole release in `all`, and a user's copies of its recipes in `copies`."""
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "all", filter="data")
    (folder / "copies").mkdir()
    for name in (*RECIPES, "sample"):
        shutil.copy(folder / f"all/{name}.py", folder / "copies")
    return folder


@pytest.fixture
def flags_of(released, text):
    """The defaults of pretrain.py have improved since, so those that the release had are given."""
    shared = CPU | {"max_steps": 6, "eval_every": 3, "eval_tokens": 256, "log_every": 1, "sample_every": 0}
    shared |= {"optimizer": "adamw", "batch_size": 2, "schedule": "constant", "warmup_steps": 2}
    pairs = write_jsonl("a.jsonl", [{"prompt": f"the cat {n}", "response": prose(1, n)[:30]} for n in range(40)])
    tuning = shared | {"base": ROOT / "tests/checkpoints/format_1/best.pt", "global_tokens": 128, "val_docs": 4}
    return {
        "pretrain": TINY | shared | {"data": text, "vocab_size": 300, "dropout": 0.1},
        "cpt": tuning | {"data": text},
        "sft": tuning | {"data": pairs, "lora_rank": 2},
        "finetune_mix": tuning | {"data": f"{text},{pairs}", "steps_per_round": 3},
    }


def test_its_public_classes_keep_their_public_methods(released):
    tree = ast.parse((released / "all/core.py").read_text("utf-8"))
    public = {"KVCache", "Row", "Rows", "Run", "Sampler", "Tokenizer"}
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in public]
    methods = [(owner.name, node.name) for owner in classes for node in owner.body if isinstance(node, ast.FunctionDef)]
    assert ("Run", "train_step") in methods
    assert [(owner, name) for owner, name in methods if name[0] != "_" and not hasattr(vars(core)[owner], name)] == []


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("recipe", RECIPES)
def test_its_losses_are_ours_and_those_of_its_recipe_on_our_code_bit_for_bit(released, flags_of, recipe, ranks):
    old, flags = imports_from(released / "all", alone=True), flags_of[recipe]
    Job(recipe, ranks, old, out="old", **flags).wait()
    Job(recipe, ranks, out="new", **flags).wait()
    Job(recipe, ranks, old, out="resumed", **flags | {"max_steps": 3}).wait()
    assert "resuming at step 3" in Job(recipe, ranks, imports_from(released / "copies"), out="resumed", **flags).wait()
    assert core.read_checkpoint(Path("old/last.pt"))[core.FORMAT_KEY] == 1  # so it was the release that ran
    for out in ("new", "resumed"):
        assert untimed(read_log(out)) == untimed(read_log("old"))
        weights = (core.load_checkpoint(f"{folder}/last.pt").model.state_dict() for folder in ("old", out))
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_its_run_resumes_under_its_own_defaults_and_its_recipe_runs_beside_core_alone(released):
    """Under Muon, whose stacked matrices round otherwise in the last bit."""
    np.save("ids.npy", np.random.default_rng(0).integers(1, 3, 20_000).cumsum() % 64)
    Path("two").mkdir()
    for path in (ROOT / "core.py", released / "all/pretrain.py"):
        shutil.copy(path, "two")
    flags = CPU | {"n_layer": 1, "n_embd": 32, "seq_len": 16, "vocab_size": 64, "schedule": "constant", "log_every": 1}
    job = partial(Job, "pretrain", 1, data="ids.npy", tokens=10**6, **flags)
    for out, steps in (("old", 9), ("resumed", 3)):
        job(imports_from(released / "all", alone=True), out=out, max_steps=steps).wait()
    for steps in (6, 9):  # the second time from a last.pt of today's
        job(out="resumed", max_steps=steps).wait()
    job(imports_from("two", alone=True), out="mixed", max_steps=9).wait()
    for out in ("resumed", "mixed"):
        for name in ("train_loss", "lr", "tokens"):
            assert column(read_log(out), name) == pytest.approx(column(read_log("old"), name), abs=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_its_runs_go_on_with_out_alone(released, flags_of, recipe, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)  # so float32 is not the default
    flags, old = flags_of[recipe], imports_from(released / "all", alone=True)
    for out, steps in (("old", 6), ("resumed", 3)):
        Job(recipe, 1, old, out=out, **flags | {"max_steps": steps}).wait()
    importlib.import_module(recipe).main(out="resumed", max_steps=6)
    assert untimed(read_log("resumed")) == untimed(read_log("old"))


def test_its_lora_run_on_a_base_with_yarn_goes_on_and_gives_an_adapter(released, text):
    hf_folder("hf", "llama", rope_parameters={"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4})
    flags = CPU | {"base": "hf", "data": text, "out": "out", "seq_len": 32, "global_tokens": 64, "eval_tokens": 64}
    flags |= {"lora_rank": 2, "lr": 0.01}
    Job("cpt", 1, imports_from(released / "all", alone=True), max_steps=2, **flags).wait()
    export.main(ckpt="out/last.pt", base="hf", out="adapter", adapter=True)
    ids = some_ids(1, 9)
    assert_same_logits(*(open_model(name).model(ids)[0] for name in ("adapter", "out/last.pt")))
    cpt.main(max_steps=3, **flags)
    assert_same_logits(*(open_model(name).model(ids)[0] for name in ("out/best.pt", "out/last.pt")))


@pytest.mark.parametrize("alone", [False, True])
def test_its_sample_py_gives_our_text(released, base, capsys, alone):
    Path("two").mkdir()
    for path in (ROOT / "core.py", released / "all/sample.py"):
        shutil.copy(path, "two")
    flags = {"ckpt": base, "prompt": "the cat", "max_new_tokens": 12}
    (expected,) = sampled(capsys, **flags)
    assert "the cat" + expected["text"] in Job("sample", 1, imports_from("two", alone=alone), **flags).wait()


@pytest.mark.parametrize("recipe", [*RECIPES, "sample"])
def test_its_recipes_still_bundle(released, recipe):
    bundle.main(released / f"copies/{recipe}.py", out="bundled.py")
    assert "--seed=1337" in Job("bundled", 1, imports_from(".", alone=True), help=True).wait()
