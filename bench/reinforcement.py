"""What grpo.py teaches a small model: to call a calculator, and to answer as a teacher does.

python -m bench.reinforcement --task=calculator --gsm8k=gsm8k/    # a folder with train.jsonl and test.jsonl
python -m bench.reinforcement --task=distillation

Each contestant's rate is chosen on validation questions, with a seed of its own. The test questions choose nothing.
"""

import random
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from json import loads
from pathlib import Path
from typing import Any, Literal

import core
import grpo
import pretrain
import sft
from bench.harness import print_row, spread, write_jsonl
from core import Settings
from inference.tools import Toolbox
from tools import evaluate

task: Literal["calculator", "distillation"] = "calculator"  # calculator or distillation
gsm8k: str = ""  # for the calculator; its questions are the calculations in GSM8K's solutions
seeds: core.Count = 3  # runs of each contestant
rates: list[str] = ["1e-4", "3e-4", "1e-3", "3e-3", "1e-2"]  # learning rates to choose from
minutes: core.Positive = 1.0  # of each contestant's training
steps: core.Count = 2000  # of the models that they start from; the student gets a share
out: str = ""  # a folder to keep the runs in

Row = dict[str, Any]
Train = Callable[..., object]  # a recipe's `main`, with all but `out`, `seed` and `lr` given
_QUIET = {"sample_every": 0, "device": "cpu", "dtype": "float32"}
_CALCULATOR = '''
import re


def calculate(expression: str):
    """Does arithmetic.

    Args:
        expression: Such as 2*(3+4).
    """
    if not re.fullmatch(r"[0-9.+*/() -]{1,60}", expression) or "**" in expression:
        raise ValueError("only arithmetic")
    return f"{eval(expression):.10g}"
'''


def _tuned(folder: Path, name: str, rows: Sequence[Row], n_layer: int, n_embd: int, **flags: Any) -> Path:
    """A new model, trained on these chats alone. All in one folder have the tokenizer of its text.jsonl."""
    shape = {"n_layer": n_layer, "n_embd": n_embd, "n_head": 4, "vocab_size": 448, "seq_len": 256}
    blank = folder / f"{name}_blank"
    pretrain.main(data=folder / "text.jsonl", out=blank, max_steps=1, lr=1e-6, prime=False, **shape, **_QUIET)
    data = write_jsonl(folder / f"{name}.jsonl", rows)
    steady = {"format": "chat", "patience": 0, "lr": 4e-3, "global_tokens": 2048, "schedule": "wsd"}
    sft.main(base=blank, data=data, out=folder / name, **steady | flags, **_QUIET)
    return folder / name / "last.pt"


def _score(checkpoint: Path, data: Path, **flags: Any) -> dict[str, float]:
    with redirect_stdout(StringIO()) as printed:
        evaluate.main(ckpt=checkpoint, data=data, generate=True, json=True, max_new_tokens=96, device="cpu", **flags)
    return loads(printed.getvalue())


def _race(folder: Path, trains: Mapping[str, tuple[Train, Row]], settings: Settings) -> dict[str, Any]:
    """Each contestant comes with its flags for evaluation. Returns its rate, and its test scores for each seed."""

    def trained(name: str, seed: int, lr: float) -> Path:
        run = folder / f"{list(trains).index(name)}_{seed}_{lr}"
        with suppress(core.UserError):  # A run that has learned nothing ends with one, and is scored all the same.
            trains[name][0](out=run, seed=seed, lr=lr, time_limit_min=settings.minutes, eval_every=0, **_QUIET)
        return run / "last.pt"

    results = {}
    for name, (_, flags) in trains.items():
        tried = {lr: _score(trained(name, 0, lr), folder / "val.jsonl", **flags) for lr in map(float, settings.rates)}
        print(f"{name}, on validation:", {lr: scores["accuracy"] for lr, scores in tried.items()}, file=sys.stderr)
        results[name] = (max(tried, key=lambda lr: tried[lr]["accuracy"]), list[Row]())
    for seed in range(1, settings.seeds + 1):  # In turn, so that a noisy minute hits all alike
        for name, (lr, scores) in results.items():
            scores.append(_score(trained(name, seed, lr), folder / "test.jsonl", **trains[name][1]))
    return results


def _calculations(path: Path) -> dict[str, str]:
    solutions = (loads(line)["answer"] for line in path.read_text("utf-8").splitlines())
    found = (pair for text in solutions for pair in re.findall(r"<<([^<>=]+)=(-?[\d.]+)>>", text))
    return {left: right for left, right in found if re.search(r"\d\)?[-+*/]", left) and len(left) < 24}


def _demonstration(row: Row, calls: bool) -> list[Row]:
    turns = [{"role": "user", "content": row["prompt"]}]
    if calls:
        call: Any = [{"name": "calculate", "arguments": {"expression": row["prompt"].removesuffix("=")}}]
        turns += [{"role": "assistant", "tool_calls": call}, {"role": "tool", "content": row["answer"][5:]}]
    return [*turns, {"role": "assistant", "content": row["answer"]}]


def _calculator(folder: Path, settings: Settings) -> dict[str, Any]:
    """Both start from the same 5,000 solved questions. For one, a third of them are solved by a call."""
    if not Path(settings.gsm8k, "test.jsonl").is_file():
        raise core.UserError("give --gsm8k, a folder with train.jsonl and test.jsonl.")
    seen, unseen = (_calculations(Path(settings.gsm8k, f"{name}.jsonl")) for name in ("train", "test"))
    rows = [{"prompt": f"{left}=", "answer": f"#### {right}"} for left, right in seen.items()]
    random.Random(0).shuffle(rows)
    test = [{"prompt": f"{left}=", "answer": f"#### {right}"} for left, right in unseen.items() if left not in seen]
    write_jsonl(folder / "test.jsonl", test)
    write_jsonl(folder / "val.jsonl", rows[: len(rows) // 20])
    rows = rows[len(rows) // 20 :]
    prompts = write_jsonl(folder / "prompts.jsonl", rows[5000:])
    (folder / "calculator.py").write_text(_CALCULATOR)
    tool = {"tools": str(folder / "calculator.py")}
    schemas = Toolbox(tool["tools"], 1).schemas
    mixed = [{"messages": _demonstration(row, n % 3 == 0), "tools": schemas} for n, row in enumerate(rows[:5000])]
    direct = [{"messages": _demonstration(row, False)} for row in rows[:5000]]
    write_jsonl(folder / "text.jsonl", ({"text": str(row).replace("'", '"')} for row in mixed))

    results = {}
    trains: dict[str, tuple[Train, Row]] = {}
    for name, chats, flags in (("with the calculator", mixed, tool), ("without", direct, {})):
        base = _tuned(folder, f"start_{len(trains)}", chats, 2, 96, max_steps=settings.steps)
        results[f"the start, {name}"] = (None, [_score(base, folder / "test.jsonl", **flags)])
        train = partial(grpo.main, base=base, data=prompts, max_new_tokens=96, val_docs=32, **flags)
        trains[f"grpo.py, {name}"] = (train, flags)
    return results | _race(folder, trains, settings)


def _sums(n_rows: int) -> list[Row]:
    """Distinct sums of three to six numbers, worked out term by term. So one slip spoils the rest."""
    generator = random.Random(0)
    rows: dict[str, str] = {}
    while len(rows) < n_rows:
        total, *terms = numbers = [generator.randrange(100) for _ in range(generator.randint(3, 6))]
        steps = [f"{total}+{term}={(total := total + term)}" for term in terms]
        rows["+".join(map(str, numbers)) + "="] = "\n".join([*steps, f"#### {total}"])
    return [{"prompt": prompt, "answer": answer} for prompt, answer in rows.items()]


def _distillation(folder: Path, settings: Settings) -> dict[str, Any]:
    """The student starts from 4,000 solved sums. It goes on with all prompts, or with solutions too."""
    rows = _sums(42_000)
    write_jsonl(folder / "test.jsonl", rows[:1000])
    write_jsonl(folder / "val.jsonl", rows[1000:2000])
    chats = [{"messages": _demonstration(row, False)} for row in rows[2000:]]
    write_jsonl(folder / "text.jsonl", ({"text": row["prompt"] + row["answer"]} for row in rows[2000:4000]))
    prompts = write_jsonl(folder / "prompts.jsonl", ({"prompt": row["prompt"]} for row in rows[2000:]))
    teacher = _tuned(folder, "teacher", chats, 4, 128, max_steps=settings.steps)
    student = _tuned(folder, "student", chats[:4000], 2, 64, max_steps=max(1, settings.steps * 3 // 5))
    results = {f"the {path.parent.name}": (None, [_score(path, folder / "test.jsonl")]) for path in (teacher, student)}

    shared = {"base": student, "teacher": teacher, "val_docs": 32}
    tune = partial(sft.main, patience=0, global_tokens=2048, schedule="wsd", **shared)
    trains: dict[str, tuple[Train, Row]] = {
        "grpo.py --teacher, on 40,000 prompts": (partial(grpo.main, data=prompts, max_new_tokens=96, **shared), {}),
        "sft.py --teacher, on its 4,000 solutions": (partial(tune, data=folder / "student.jsonl"), {}),
        "sft.py --teacher, on 40,000 solutions": (partial(tune, data=folder / "teacher.jsonl"), {}),
    }
    return results | _race(folder, trains, settings)


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    with tempfile.TemporaryDirectory() as temporary, redirect_stdout(sys.stderr):
        folder = Path(settings.out or temporary)
        folder.mkdir(parents=True, exist_ok=True)
        results = (_calculator if settings.task == "calculator" else _distillation)(folder, settings)
    print_row("", "lr", "test accuracy", "calls for each question", "questions", heading=True)
    for name, (lr, scores) in results.items():
        calls = [score.get("tool_calls", 0) / score["questions"] for score in scores]
        accuracy = spread([score["accuracy"] for score in scores], ".1%")
        print_row(name, lr or "", accuracy, spread(calls), scores[0]["questions"])


if __name__ == "__main__":
    core.run_script(main)
