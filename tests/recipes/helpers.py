"""Test data and helpers for the subjects in this folder."""

import importlib
import json
import os
from contextlib import suppress
from pathlib import Path

import torch

import dpo
from tests.helpers import CPU, load, prose, read_log, untimed, write_jsonl

PAIRS = [
    {"prompt": f"{prose(1, n)[:12]}?", "chosen": f"{prose(1, n, 'cat dog')[: 5 + n % 9]}!", "rejected": f"a mat {n}."}
    for n in range(60)
]

RECIPES = ["pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo"]

FOLDERS = ("step-0", "latest")  # a signal exports one more


def tune(base, **flags):
    flags = CPU | {"data": write_jsonl("p.jsonl", PAIRS), "out": "out", "log_every": 1, "sample_every": 0} | flags
    dpo.main(base=base, **flags)
    return read_log(flags["out"])


def here(recipe, flags):
    importlib.import_module(recipe).main(**flags)


def reports(pipe):
    with suppress(EOFError):
        while pipe.poll(90):
            yield pipe.recv()


def essence(path):
    """A file's content, but for timings and the folder of the data."""
    if path.name == "log.csv":
        return untimed(read_log(path.parent))
    if path.name == "settings.json":  # it lists the libraries that the process has imported
        return json.loads(path.read_text()) | {"versions": None}
    if path.suffix != ".pt":
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
    saved = load(path)
    saved["val_loss"] = repr(saved.get("val_loss"))  # grpo.py's is NaN
    if resume := saved.get("resume"):
        resume["state"] = {name: value for name, value in resume["state"].items() if not name.endswith("_s")}
        resume["log"] = untimed(json.loads(resume["log"]))
        del resume["settings"]  # they name the folders; settings.json is compared
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().tobytes(), saved)


def assert_same_run(expected, got="out", but=()):
    """The same files, hidden ones too, with the same bits."""
    one, other = (
        {path.relative_to(out): essence(path) for path in Path(out).rglob("*") if not any(w in str(path) for w in but)}
        for out in (expected, got)
    )
    assert sorted(one) == sorted(other)
    assert [name for name in one if one[name] != other[name]] == []
