import io
import json
import os
import pty
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import core
import sample
from tests.helpers import ROOT, SCRIPTS, TINY, command, lively_model, load, prose, run, sampled, small_tokenizer, train
from tests.processes import forked, forked_ranks
from tools import bundle

GREEDY = core.Sampler(temperature=0)


@pytest.fixture
def endless():
    """A tokenizer with no stop token."""
    return core.Tokenizer(small_tokenizer(".").definition)


@pytest.fixture
def trained(text, capsys):
    train(text, max_steps=3)
    capsys.readouterr()


def generated(model, tokenizer, prompts, count, sampler=GREEDY):
    return [list(ids) for ids in zip(*core.generate(model, tokenizer, prompts, count, sampler), strict=True)]


def test_a_ragged_cached_batch_equals_each_prompt_alone_and_uncached(endless):
    model, prompts = lively_model(), [[5], [9, 8, 7, 6, 5, 4], [1, 2, 3]]
    for prompt, got in zip(prompts, generated(model, endless, prompts, 20), strict=True):
        assert model(torch.tensor([prompt + got[:-1]]))[0][0, len(prompt) - 1 :].argmax(-1).tolist() == got


def test_generation_goes_on_past_the_context(endless):
    model, prompt = lively_model(), list(range(40))
    ids = prompt + generated(model, endless, [prompt], 60)[0]
    for end, width in ((40, 32), (41, 24), (49, 32), (50, 24), (99, 28)):
        assert model(torch.tensor([ids[end - width : end]]))[0][0, -1].argmax() == ids[end]


def test_padded_vocabulary_rows_are_never_sampled(endless):
    ids = generated(lively_model(vocab_size=3000), endless, [[1]] * 8, 20, core.Sampler(5.0, top_k=0))
    assert 250 < max(map(max, ids)) < endless.size


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (core.Sampler(1.0, 0), [0.1, 0.5, 0.3, 0.1]),
        (core.Sampler(0.5, 0), [1 / 36, 25 / 36, 9 / 36, 1 / 36]),
        (core.Sampler(1.0, 2), [0, 0.625, 0.375, 0]),
        (core.Sampler(1.0, 0, top_p=0.6), [0, 0.625, 0.375, 0]),
        (core.Sampler(1.0, 0, min_p=0.3), [0, 0.625, 0.375, 0]),
        (core.Sampler(0.0, repetition_penalty=2), [0, 0, 1, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(sampler, expected):
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().repeat(4000, 1)
    chosen = sampler._choose(logits, [[1]] * 4000, torch.Generator().manual_seed(0))
    assert (chosen.bincount(minlength=4) / 4000).tolist() == pytest.approx(expected, abs=0.025)


def test_an_overfitted_model_finishes_each_document_and_stops(capsys):
    texts = [f"{number} {text}" for number, text in enumerate(prose(8).split("\n\n")[:8])]
    texts = [" ".join(text.split()[:4]) for text in texts]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts * 9))
    Path("b.jsonl").write_text(json.dumps({"text": "the cat"}))
    by_heart = {"allow_overlap": True, "early_decay": False, "dedup": False}
    train("a.jsonl", val_data="b.jsonl", max_steps=120, stride=1, lr=5e-3, **by_heart)
    for text in texts:
        (got,) = sampled(capsys, prompt=text[0], temperature=0)
        assert (got["prompt"] + got["text"], got["stop"], got["ids"][-1]) == (text, "eos", 0)


def test_samples_differ_and_the_seed_repeats_them(trained, capsys):
    first, again, other = (sampled(capsys, prompt="the", num_samples=3, max_new_tokens=5, seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert len({tuple(got["ids"]) for got in first}) == 3
    assert list(first[0]) == ["prompt", "prompt_ids", "ids", "text", "stop"]


def test_streaming_never_shows_half_a_character(trained, monkeypatch, capsys):
    ids, shown = core.load_checkpoint("out").tokenizer.encode([SCRIPTS])[0], []
    script = iter(ids)
    monkeypatch.setattr("inference.slots.choose_tokens", lambda *_: torch.tensor([[next(script)]]))
    with redirect_stdout(SimpleNamespace(write=shown.append, flush=lambda: None, isatty=lambda: False)):
        sample.main(prompt="A ", max_new_tokens=len(ids), device="cpu")
    assert "".join(shown) == f"A {SCRIPTS}\n"
    assert len(shown) > 2 * 40  # each print writes its text and its end
    assert "tok/s" in capsys.readouterr().err


def test_a_prompt_comes_from_a_file_or_a_pipe(trained, monkeypatch, capsys):
    Path("p.txt").write_bytes("the\rcafé\r\n".encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("the\ncafé\n"))
    assert sampled(capsys, prompt_file="p.txt") == sampled(capsys) == sampled(capsys, prompt="the\ncafé")


def test_a_terminal_is_asked_for_prompts(trained):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"the cat\na dog\nthe cat\n\x04")
    done = subprocess.run(command("sample.py", json=1), stdin=terminal, capture_output=True, timeout=60, check=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["prompt"] for line in lines] == ["the cat", "a dog", "the cat"]
    assert lines[0]["ids"] != lines[2]["ids"]


def test_a_cp1252_console_gets_escapes(trained):
    done = run(
        [sys.executable, str(ROOT / "sample.py"), "--prompt", "नमस्ते"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        errors="replace",
    )
    assert done.stdout.startswith("\\u0928")


def test_a_copy_without_core_says_how_to_make_one_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "core", None)
    with pytest.raises(SystemExit, match=r"tools\.bundle sample\.py"):
        runpy.run_path(str(ROOT / "sample.py"))


def test_a_checkpoint_with_no_tokenizer_takes_one_that_fits(tokens, capsys):
    train(tokens, max_steps=1, vocab_size=290)
    with pytest.raises(core.UserError, match="--tokenizer"):
        sample.main(prompt="a")
    small_tokenizer(".", 300)
    with pytest.raises(core.UserError, match="300 ids"):
        sample.main(prompt="a", tokenizer="tokenizer.json")
    small_tokenizer(".", 290)
    assert sampled(capsys, prompt="a", tokenizer="tokenizer.json")[0]["ids"]


MODEL_PY = """
import torch.nn.functional as F
from torch import nn

class Bigram(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config["vocab_size"], config["n_embd"])
        self.blocks = nn.ModuleList(nn.Linear(config["n_embd"], config["n_embd"]) for _ in range(config["n_layer"]))
        self.unused = nn.Linear(2, 2)
        self.out = nn.Linear(config["n_embd"], config["vocab_size"])
        self.out.weight = self.embed.weight

    def forward(self, idx, targets=None):
        x = self.embed(idx)
        for block in self.blocks:
            x = block(x).tanh()
        logits = self.out(x)
        loss = None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
        return logits, loss

get_model = Bigram
"""


def test_the_hackathon_command_line_trains_the_model_beside_the_script(tokens):
    Path("entry").mkdir()
    Path("entry/model.py").write_text(MODEL_PY)
    script = Path("entry/train.py").resolve()
    bundle.main("pretrain.py", out=script)
    flags = {"data_dir": tokens, "checkpoint_path": "final.pt", "seq_len": 16, "batch_size": 2, "grad_accum_steps": 2}
    done = forked_ranks(command(script, max_steps=3, **flags), 2)
    assert "10 min or 3 steps" in done.stdout
    assert "lr 0.0006" in done.stdout
    Path("final.pt").unlink()
    assert "is finished" in forked(command(script, max_steps=3, **flags)).stdout
    saved, source = load("final.pt"), {}
    exec(MODEL_PY, source)
    source["get_model"](saved["config"]).load_state_dict(saved["model"], strict=True)
    torch.testing.assert_close(saved["model"], load()["model"], atol=0, rtol=0)


def test_a_model_of_ones_own_scores_as_its_forward_does_and_samples(text, capsys):
    Path("mine.py").write_text(MODEL_PY)
    samples = {"sample_every": 2, "sample_prompts": ["a", "the cat sat"]}
    train(text, model="mine.py", max_steps=2, activation_checkpointing=True, **samples)
    with pytest.raises(core.UserError, match="--model="):
        sample.main(prompt="a")
    (got,) = sampled(capsys, model="mine.py", prompt="the", temperature=0, max_new_tokens=TINY["seq_len"] + 4)
    for flags in ({"num_samples": 2}, {"json": True, "log_probs": True}):
        sample.main(model="mine.py", prompt="the", max_new_tokens=2, **flags)
        assert "warning" not in capsys.readouterr().err
    model = core.load_checkpoint("out", "mine.py").model
    ids = torch.tensor([got["prompt_ids"] + got["ids"]])
    assert model.network(ids)[0][0, -2].argmax() == ids[0, -1]
    row = core.Row(ids[0, :-1].numpy(), ids[0, 1:].numpy().copy())
    row.targets[:3] = core.IGNORE
    expected = model.network(ids[:, 3:-1], ids[:, 4:])[1] * (ids.size(1) - 4)
    torch.testing.assert_close(model.loss(core.Batch.of([row])), expected)


def test_changed_code_in_ones_own_model_is_another_run_but_a_comment_is_not(tokens):
    for steps, code in enumerate((MODEL_PY, MODEL_PY + "# a note\n"), 1):
        Path("mine.py").write_text(code)
        assert len(train(tokens, model="mine.py", max_steps=steps)) == steps
    Path("mine.py").write_text(MODEL_PY.replace("tanh", "sigmoid"))
    with pytest.raises(core.UserError, match="differs in model"):
        train(tokens, model="mine.py", max_steps=3)


@pytest.mark.parametrize("path", ["tokens", "out/last.pt", "tokens/val.bin/final.pt"])
def test_a_bad_checkpoint_path_is_found_before_training(tokens, path):
    with pytest.raises(core.UserError, match="--checkpoint_path"):
        train(tokens, checkpoint_path=path, max_steps=1)
    assert not Path("out").exists()
