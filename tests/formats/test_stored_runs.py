"""What a release stored opens and resumes in every later one.

The files in tests/checkpoints are never made again. A new release or format adds a folder.
"""

import csv
import importlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import core
import cpt
import pretrain
import sft
from bench.patching import patch_everywhere
from tests.helpers import (
    CPU,
    ROOT,
    assert_same_logits,
    column,
    open_model,
    read_jsonl,
    read_log,
    resolved,
    sampled,
    untimed,
    write_jsonl,
)
from tests.processes import Job
from tools import export

CHECKPOINTS = ROOT / "tests/checkpoints"
STORED_RUNS = CHECKPOINTS / "stored_runs"
IDS = torch.tensor([[1, 270, 2]])

RUNS = [
    "f9b6cbf/pretrain",
    "f9b6cbf/cpt",
    "f9b6cbf/cpt_lora_yarn",
    "f9b6cbf/sft",
    "f9b6cbf/finetune_mix",
    "fc95afd/pretrain",
    "fc95afd/cpt",
    "fc95afd/sft",
    "fc95afd/sft_new_tokens",
    "fc95afd/finetune_mix",
    "fc95afd/dpo",
    "fc95afd/grpo",
]
NEED_TRANSFORMERS = ["f9b6cbf/cpt_lora_yarn", "fc95afd/cpt"]


def restore(run):
    """Copies a stored run to `out`, beside its data and base. Returns its recipe and its flags."""
    if run in NEED_TRANSFORMERS:
        pytest.importorskip("transformers")
    shutil.copytree(STORED_RUNS / "inputs", ".", dirs_exist_ok=True)
    expectations = shutil.ignore_patterns("command.txt", "opened.json", "uninterrupted.csv")
    shutil.copytree(STORED_RUNS / run, "out", ignore=expectations)
    _python, script, *words = (STORED_RUNS / run / "command.txt").read_text().split()
    flags = dict(word.removeprefix("--").split("=") for word in words)
    return script.removesuffix(".py"), flags


def assert_resumed_as_if_uninterrupted(run, printed):
    # A run that started afresh could write the same log.
    assert "resuming at step 5" in printed
    with (STORED_RUNS / run / "uninterrupted.csv").open() as file:
        expected = untimed(csv.DictReader(file))
    log = read_log()
    assert column(log, "iter") == column(expected, "iter")
    for name in expected[0]:
        # CPUs round differently. The rate is too small for an absolute tolerance.
        tolerance = {"rel": 1e-4} if name == "lr" else {"abs": 1e-4}
        assert column(log, name) == pytest.approx(column(expected, name), **tolerance), name


def logits_of(checkpoint):
    return open_model(checkpoint).model(IDS)[0]


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes_with_its_whole_command(run, capsys):
    recipe, flags = restore(run)
    importlib.import_module(recipe).main(**flags)
    assert_resumed_as_if_uninterrupted(run, capsys.readouterr().out)


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes_with_out_alone(run, capsys, monkeypatch):
    # Format 1 does not record that the CPU was asked for, so its runs would move to a GPU.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    recipe, _ = restore(run)
    importlib.import_module(recipe).main(out="out")
    assert_resumed_as_if_uninterrupted(run, capsys.readouterr().out)


@pytest.mark.parametrize("run", ["f9b6cbf/pretrain", "fc95afd/sft_new_tokens"])
def test_a_stored_run_resumes_on_two_ranks(run):
    recipe, flags = restore(run)
    printed = Job(recipe, 2, **flags).wait()
    assert_resumed_as_if_uninterrupted(run, printed)


@pytest.mark.parametrize("run", ["f9b6cbf/pretrain", "f9b6cbf/cpt_lora_yarn"])
def test_a_run_from_format_1_resumes_again_from_a_save_of_this_version(run, capsys):
    recipe, flags = restore(run)
    main = importlib.import_module(recipe).main
    main(**flags)
    assert_resumed_as_if_uninterrupted(run, capsys.readouterr().out)
    main(out="out", max_steps=10, device="cpu")
    assert "resuming at step 8" in capsys.readouterr().out
    assert column(read_log(), "iter")[-3:] == [8, 9, 10]
    # The last step is the best. Under LoRA, best.pt is merged and last.pt holds only the adapter.
    assert_same_logits(logits_of("out/best.pt"), logits_of("out/last.pt"))


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_checkpoint_gives_the_text_and_logits_that_its_release_gave(run, capsys):
    restore(run)
    opened = json.loads((STORED_RUNS / run / "opened.json").read_text())
    for checkpoint in Path("out").glob("*.pt"):
        expected = opened.pop(checkpoint.name)
        flags = {"prompt": "the cat", "temperature": 0, "max_new_tokens": 6, "dtype": "float32"}
        (got,) = sampled(capsys, ckpt=checkpoint, **flags)
        assert got["text"] == expected["text"]
        logits = logits_of(checkpoint)[0, -1].tolist()
        # ChatML's tokens are among the first three ids, or the last three if a run added them.
        assert logits[:3] + logits[-3:] == pytest.approx(expected["logits"], abs=1e-4)
    assert not opened


def test_a_stored_run_keeps_its_defaults_over_many_epochs_and_so_does_its_repeat(capsys):
    _, flags = restore("fc95afd/pretrain")
    pretrain.main(config="out/settings.json", out="again")
    assert not resolved("again")["early_decay"]
    with mock.patch.object(core, "Run") as make_run, mock.patch.object(pretrain, "explain_early_end"):
        pretrain.main(**flags | {"max_steps": None, "time_limit_min": 600})
    _, _, rows, settings = make_run.call_args.args
    assert (settings.epochs, settings.bpe_dropout, settings.dropout, settings.early_decay) == (None, 0, 0, False)
    first, third = ({rows[n + epoch * len(rows)].inputs.tobytes() for n in range(len(rows))} for epoch in (0, 2))
    assert first == third


def test_a_stored_run_whose_rows_have_changed_says_so_and_keeps_its_held_out_set(capsys):
    _, flags = restore("fc95afd/cpt_copies")
    before = column(read_log(), "val_loss")
    write_jsonl("other/crawl.jsonl", read_jsonl("crawl.jsonl")[1:])
    with pytest.raises(core.UserError, match="differs in data"):
        cpt.main(**flags | {"data": "other/crawl.jsonl"})
    cpt.main(**flags | {"max_steps": None, "epochs": 1, "dry_run": True})
    assert "an epoch is 339 rows" in capsys.readouterr().out  # As fc95afd printed, with the copies

    cpt.main(**flags | {"max_steps": 6, "lr": 1e-30})
    printed = capsys.readouterr().out
    assert "resuming at step 4" in printed
    assert "changed   the rows that follow" in printed
    assert column(read_log(), "val_loss") == pytest.approx([*before, before[-1]], abs=1e-4)

    cpt.main(**flags | {"max_steps": 8})
    assert "the rows that follow" not in capsys.readouterr().out
    write_jsonl("crawl.jsonl", read_jsonl("crawl.jsonl")[1:])
    with pytest.raises(core.UserError, match="differs in data"):
        cpt.main(**flags | {"max_steps": 10})


def test_a_lora_run_in_format_1_on_a_base_with_yarn_exports_an_adapter():
    restore("f9b6cbf/cpt_lora_yarn")
    export.main(ckpt="out/last.pt", base="yarn", out="adapter", adapter=True)
    assert_same_logits(logits_of("adapter"), logits_of("out/last.pt"))


# The runs in format_1, format_1_primed, format_2 and format_3 -------------------------------------

FLAGS = CPU | {"n_layer": 1, "n_embd": 16, "n_head": 2, "seq_len": 16, "global_tokens": 64}
FLAGS |= {"schedule": "constant", "max_steps": 40}


def test_a_run_in_format_1_samples_and_resumes(capsys):
    stored = Path(shutil.copytree(CHECKPOINTS / "format_1", "stored"))
    best = stored / "best.pt"
    (got,) = sampled(capsys, ckpt=best, prompt="the cat", temperature=0, max_new_tokens=6)
    assert got["text"] == " ran ran ran ran ran ran"
    pretrain.main(data=stored, resume_from=stored, eval_every=20, **FLAGS)
    assert "resuming at step 20" in capsys.readouterr().out
    uninterrupted = [2.993, 2.5907, 2.307, 2.3052]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=1e-3)


def test_a_primed_run_resumes_with_the_optimizer_that_it_was_stored_with():
    stored = CHECKPOINTS / "format_1_primed"
    pretrain.main(data=CHECKPOINTS / "format_1", resume_from=stored, **FLAGS)
    uninterrupted = [2.311044, 2.327118, 2.296424, 2.302303]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=5e-5)


def test_a_run_in_format_2_keeps_the_step_and_optimizer_that_the_scaling_rule_gave_it(monkeypatch):
    # A later release may have another rule.
    patch_everywhere("_between", lambda *given: 0.5, monkeypatch.setattr)
    flags = FLAGS | {"global_tokens": None, "eval_every": 10}
    pretrain.main(data=CHECKPOINTS / "format_1", resume_from=CHECKPOINTS / "format_2", **flags)
    uninterrupted = [2.288722, 2.267398, 2.31719, 2.234738, 2.342274]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=5e-5)


def test_a_lora_run_in_format_3_finds_its_base_and_resumes_with_its_stored_settings_and_rows():
    shutil.copytree(CHECKPOINTS / "format_3", "out")
    shutil.copy(CHECKPOINTS / "format_1/best.pt", "base.pt")
    write_jsonl("a.jsonl", [{"prompt": f"the cat {n}", "response": "a dog ran"} for n in range(20)])
    logits = core.load_checkpoint("out/last.pt").model(IDS)[0]
    assert logits[0, -1, :3].tolist() == pytest.approx([0.99168, -0.91335, 2.1243], abs=1e-4)
    sft.main(out="out", max_steps=8)
    uninterrupted = [3.097037, 2.701818, 2.675826]
    assert column(read_log(), "val_loss") == pytest.approx(uninterrupted, abs=5e-5)


# The public classes -------------------------------------------------------------------------------

# These are the public methods and properties in fc95afd. KVCache, Row and Sampler had none.
PUBLIC_METHODS = {
    "Batch": ["of", "pinned_for", "target_ids", "to"],
    "Loss": ["sums"],
    "Rows": ["fingerprint"],
    "Run": [
        "due",
        "evaluate",
        "evaluating",
        "history",
        "is_over",
        "record",
        "row_numbers",
        "save",
        "say",
        "show_samples",
        "step",
        "train_step",
    ],
    "Tokenizer": [
        "backend",
        "count_bytes",
        "decode",
        "encode",
        "encode_prompt",
        "fits",
        "from_file",
        "letter",
        "naming_unknown",
        "role_tokens",
        "size",
        "special_tokens",
        "start_ids",
        "stop_ids",
        "vocabulary_digest",
    ],
}


@pytest.mark.parametrize("name", PUBLIC_METHODS)
def test_a_public_class_keeps_its_public_methods(name):
    public_class = getattr(core, name)
    assert [method for method in PUBLIC_METHODS[name] if not hasattr(public_class, method)] == []
