"""The stage that checks results. Each job returns what it saw, or raises."""

import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from json import loads
from pathlib import Path
from typing import Any

import dpo
import grpo
import pretrain
from bench.gpu import materials
from bench.gpu.stage import Job, Stage, last_line
from bench.harness import ROOT, Figures, as_flags, read_log, write_jsonl
from core import UserError, rank

Flags = Mapping[str, Any]
_TOLERANCE = 0.05  # of a loss: a GPU's kernels need not repeat their bits


def _val_losses(out: str) -> list[float]:
    return [float(row["val_loss"]) for row in read_log(out) if row["val_loss"]]


def _same_loss(got: float, expected: float) -> str:
    if not abs(got - expected) < _TOLERANCE:
        raise UserError(f"the loss is {got:.4f}, where {expected:.4f} was expected.")
    return f"loss {got:.4f}, against {expected:.4f}"


def _tests() -> Figures:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.returncode:
        raise UserError(last_line(done.stdout))
    return {"seen": last_line(done.stdout)}


def _kill_children(parent: int) -> None:
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has ended since
            if f"\nPPid:\t{parent}\n" in status.read_text(errors="replace"):
                os.kill(int(status.parent.name), signal.SIGKILL)


def _kill_and_resume(flags: Flags, n_ranks: int) -> Figures:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc_per_node={n_ranks}", str(ROOT / "pretrain.py"), *as_flags(flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as killed:
        for _line in killed.stdout or ():
            if Path("out/last.pt").exists():
                _kill_children(killed.pid)
                break
        killed.communicate()
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    if not killed.returncode or "resuming at step" not in printed or "Finished at" not in printed:
        raise UserError("the run was not killed halfway, or did not resume.")
    step_tokens = loads(Path("out/settings.json").read_text())["global_tokens"]
    pretrain.main(out="whole", global_tokens=step_tokens, **flags)
    step = printed.partition("resuming at step ")[2].split()[0]
    return {"seen": f"resumed at step {step}; {_same_loss(_val_losses('out')[-1], _val_losses('whole')[-1])}"}


def _every_recipe(flags: Flags, pairs: Path) -> Figures:
    pretrain.main(**flags)
    seen = []
    for name in ("cpt", "sft", "finetune_mix"):
        recipe = importlib.import_module(name)
        recipe.main(base="out/best.pt", data=pairs, out=name, max_steps=20, val_docs=8, device=flags["device"])
        before, *_, after = _val_losses(name)
        if not after < before:
            raise UserError(f"{name}.py did not learn: {before:.3f} to {after:.3f}.")
        seen.append(f"{name} {before:.3f} to {after:.3f}")
    importlib.import_module("sample").main(ckpt="sft", prompt="def main(", device=flags["device"])
    return {"seen": "; ".join(seen)}


def _beyond_sft(flags: Flags, pairs: Path) -> Figures:
    """A student, DPO and GRPO, each on a task that is learned in a few steps."""
    pretrain.main(**flags)
    pretrain.main(teacher="out", out="student", prime=False, **flags)
    rows = [list(loads(line).values()) for line in pairs.read_text("utf-8").splitlines()[:256]]
    preferences = ({"prompt": asked[:80], "chosen": told[:80], "rejected": told[:80].upper()} for asked, told in rows)
    data = write_jsonl(Path("preferences.jsonl"), preferences)
    Path("reward.py").write_text("def reward(completions): return [text.count('e') for text in completions]")
    shared = {"base": "out", "data": data, "max_steps": 20, "val_docs": 8, "sample_every": 0, "device": flags["device"]}
    dpo.main(out="dpo", **shared)
    grpo.main(out="grpo", reward="reward.py", max_new_tokens=8, beta=0.01, lr=5e-3, **shared)
    seen = []
    for out, column, sign in (("student", "train/kl", -1), ("dpo", "val_loss", -1), ("grpo", "train/reward", 1)):
        before, *_, after = (float(row[column]) for row in read_log(out) if row[column])
        if not sign * (after - before) > 0:
            raise UserError(f"{out} did not learn: {column} went from {before:.3f} to {after:.3f}.")
        seen.append(f"{out}: {column} {before:.3f} to {after:.3f}")
    return {"seen": "; ".join(seen)}


def _pretrain_in_two_halves(flags: Flags) -> Figures:
    for steps in (flags["max_steps"] // 2, flags["max_steps"]):
        pretrain.main(**{**flags, "max_steps": steps})
    return {"val_loss": _val_losses("out")[-1] if rank() == 0 else None}


def check(stage: Stage) -> None:
    n_ranks, flags = stage.n_devices, {"data": materials.tokens(stage, "5m"), "device": stage.device}
    flags |= materials.shape(stage, "5m") | {"max_steps": 40, "sample_every": 0, "eval_tokens": 2**12}
    small = flags | {"global_tokens": 256 if stage.quick else 2**14}
    owners = flags | {
        "batch_size": 32,
        "max_steps": 60 if stage.quick else 400,
        "save_every": 10,
    }
    jobs = {
        "tests/gpu": Job(_tests, {}),
        "torchrun, killed and resumed": Job(_kill_and_resume, {"flags": owners, "n_ranks": n_ranks}),
        "the tuning recipes": Job(_every_recipe, {"flags": small, "pairs": materials.pairs(stage)}),
        "a teacher, DPO and GRPO": Job(_beyond_sft, {"flags": small, "pairs": materials.pairs(stage)}),
    }
    groups = {"one process": (0, False), f"DDP on {n_ranks}": (n_ranks, False), f"FSDP2 on {n_ranks}": (n_ranks, True)}
    for name, (ranks, shard) in groups.items():
        jobs[name] = Job(_pretrain_in_two_halves, {"flags": small | {"shard": shard}}, ranks)
    results = stage.run(jobs, at_once=3)
    alone = results.pop("one process", None)
    for name in sorted(groups.keys() & results.keys()):
        try:
            results[name]["seen"] = _same_loss(results[name]["val_loss"], alone["val_loss"] if alone else float("nan"))
        except UserError as error:
            stage.fail(name, str(error))
            del results[name]
    stage.table(["Passed", "With"], ([name, figures["seen"]] for name, figures in results.items()))
