"""tools.evaluate beside lm-eval on the same file, question by question, and their speeds. pip install "lm-eval[hf]"

python -m bench.lm_eval_parity --task=piqa --data=piqa/valid.jsonl --ckpt=openai-community/gpt2

lm-eval runs its own definition of the task, in which only the data is replaced. Both sides are whole processes.
"""

import sys
import tempfile
from collections.abc import Iterator
from json import dumps, loads
from pathlib import Path
from typing import Any

import core
from bench.harness import as_flags, print_row, spread, timed_python, write_jsonl
from runtime.console import needs
from runtime.devices import pick_device

_DEFINITIONS = {
    "piqa": "piqa/piqa", "arc_easy": "arc/arc_easy", "lambada_openai": "lambada/lambada_openai", "gsm8k": "gsm8k/gsm8k",
    "hellaswag": "hellaswag/hellaswag", "boolq": "super_glue/boolq/default",
    "mmlu": "mmlu/default/mmlu_{subject}",
}  # fmt: skip

task: str = "piqa"  # piqa, arc_easy, lambada_openai, gsm8k, hellaswag, boolq, or mmlu (one subject)
data: str = ""  # its JSONL file: PIQA's and GSM8K's own, llm-foundry's of ARC and LAMBADA, or else the Hub's rows
ckpt: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Hugging Face folder or Hub id
limit: int = 0  # only the first questions; 0 for all
shots: int = 0  # the first ones of the same file
chat: bool = False  # for GSM8K: ask in the model's chat template
their_batch_sizes: list[str] = ["16"]  # to try for lm-eval; the fastest counts
rounds: core.Count = 1  # runs of each side


def _rows_as_on_the_hub(name: str, path: Path) -> Iterator[dict[str, Any]]:
    rows = list(map(loads, path.read_text("utf-8").splitlines()))
    labels = path.with_name(f"{path.stem}-labels.lst").read_text().split() if name == "piqa" else []
    for number, row in enumerate(rows):
        if name == "piqa":
            row["label"] = int(labels[number])
        elif name == "arc_easy":
            choices = {"text": row["choices"], "label": list("ABCDE"[: len(row["choices"])])}
            question = row["query"].removeprefix("Question: ")
            row = {"question": question, "choices": choices, "answerKey": "ABCDE"[row["gold"]]}
        elif name == "lambada_openai":
            row = {"text": f"{row['context']} {row['continuation']}"}
        elif name == "boolq" and "answer" in row:  # lm-eval reads SuperGLUE's copy.
            row["label"] = int(row.pop("answer"))
        yield row


def _write_task(settings: core.Settings, folder: Path) -> None:
    import lm_eval

    if settings.task not in _DEFINITIONS:
        raise core.UserError(f"--task must be one of {', '.join(_DEFINITIONS)}.")
    hub_rows = list(_rows_as_on_the_hub(settings.task, Path(settings.data)))
    name = _DEFINITIONS[settings.task].format(subject=hub_rows[0].get("subject"))
    original = Path(lm_eval.__path__[0], "tasks", f"{name}.yaml")
    rows = write_jsonl(folder / "rows.jsonl", hub_rows)
    config: dict[str, Any] = {"include": str(original), "task": "local", "tag": []}
    config |= {"dataset_path": "json", "dataset_name": None}
    config |= {"dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test", "fewshot_split": "test"}
    config |= {"training_split": None, "validation_split": None, "fewshot_config": {"sampler": "first_n"}}
    if settings.chat:
        config["doc_to_text"] = "{{question}}"
    (folder / "local.yaml").write_text(dumps(config))


def _theirs(settings: core.Settings, folder: Path, batch_size: str) -> float:
    flags = {"model": "hf", "model_args": f"pretrained={settings.ckpt},dtype=float32", "device": settings.device}
    flags |= {"include_path": folder, "tasks": "local", "num_fewshot": settings.shots, "batch_size": batch_size}
    flags |= {"output_path": folder / "theirs"} | ({"limit": settings.limit} if settings.limit else {})
    chat = ["--apply_chat_template", "--fewshot_as_multiturn"] if settings.chat else []
    return timed_python("-m", "lm_eval", *as_flags(flags), "--log_samples", *chat)[0]


def _ours(settings: core.Settings, folder: Path) -> float:
    flags = {name: getattr(settings, name) for name in ("ckpt", "limit", "shots", "device")}
    flags |= {"data": Path(settings.data).resolve(), "answers": folder / "ours.jsonl", "json": True}
    if settings.task == "gsm8k":
        flags |= {"generate": True, "raw": not settings.chat}
    seconds, printed = timed_python("-m", "tools.evaluate", *as_flags(flags))
    print(printed, end="", file=sys.stderr)
    return seconds


def _compare(folder: Path) -> None:
    def read(path: Path) -> list[dict[str, Any]]:
        return list(map(loads, path.read_bytes().splitlines()))

    ours, logged = read(folder / "ours.jsonl"), read(max(folder.glob("theirs/*/samples_*.jsonl")))
    theirs = sorted((row for row in logged if row["filter"] != "strict-match"), key=lambda row: row["doc_id"])
    their_scores = [row["exact_match" if "exact_match" in row else "acc"] for row in theirs]
    gap, n_differing = 0.0, 0
    for our, their, score in zip(ours, theirs, their_scores, strict=True):
        if "text" in our:
            their_answer = their["resps"][0][0], their["filtered_resps"][0]
            differs = our["text"].strip() != their_answer[0].strip()
        else:
            their_answer, own = their["filtered_resps"], our.get("log_probs") or [our["log_prob"]]
            own_gap = max(abs(a - float(b[0])) for a, b in zip(own, their_answer, strict=True))
            gap, differs = max(gap, own_gap), own_gap > 0.01
        if differs or our["score"] != score:
            n_differing += 1
            print(f"\nours:    {dumps(our)}\nlm-eval: {dumps(their_answer)}, score {score}")
    print_row("Questions", "Right", "Right in lm-eval", "Differing", "Widest gap in log-probability", heading=True)
    n_right, their_n_right = sum(our["score"] for our in ours), sum(their_scores)
    shown_gap = "" if "text" in ours[0] else f"{gap:.1e}"  # written answers have no log-probability
    print_row(len(ours), f"{n_right:g}", f"{their_n_right:g}", n_differing, shown_gap)


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=("device",))
    settings.device = str(pick_device(settings.device))
    with tempfile.TemporaryDirectory() as name:
        with needs("this benchmark", 'pip install "lm-eval[hf]"'):
            _write_task(settings, folder := Path(name))
        ours, theirs = list[float](), {size: list[float]() for size in settings.their_batch_sizes}
        for _ in range(settings.rounds):
            ours.append(_ours(settings, folder))
            for size, seconds in theirs.items():
                seconds.append(_theirs(settings, folder, size))
        _compare(folder)
    print_row("", "Seconds", "Times ours", heading=True)
    print_row("stockpot", spread(ours, ".0f"), "")
    for size, seconds in theirs.items():
        ratios = [their / our for their, our in zip(seconds, ours, strict=True)]
        print_row(f"lm-eval, batches of {size}", spread(seconds, ".0f"), spread(ratios))


if __name__ == "__main__":
    core.run_script(main)
