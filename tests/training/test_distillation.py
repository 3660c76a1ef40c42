"""`teacher`, beside the plain formula on transformers' models."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import core
import cpt
import pretrain
import sft
from bench.patching import patch_everywhere
from loaders.encode.bpe import train_bpe
from tests.helpers import CPU, TINY, column, hf_folder, lively_model, load, open_model, prose, read_log, write_jsonl
from training.distillation import objective_for


def objective_of(teacher, **flags):
    settings = core.read_settings("cpt", CPU | {"seq_len": 32} | flags)
    return objective_for(core.Pretrained(teacher, None), settings)


@pytest.mark.parametrize(
    ("student_family", "teacher_family", "teacher_ids"),
    [("llama", "qwen3", 300), ("gemma2", "gemma2", 320), ("cohere", "llama", 300), ("qwen3", "cohere", 300)],
)
def test_the_loss_and_gradient_follow_the_formula(student_family, teacher_family, teacher_ids, monkeypatch):
    patch_everywhere("loss_chunk_size", lambda *_: 7, monkeypatch.setattr)
    cap = {"final_logit_softcapping": 2.0} if student_family == "gemma2" else {}
    student = hf_folder("student", student_family, **cap)
    teacher = hf_folder("teacher", teacher_family, hidden_size=48, vocab_size=teacher_ids, **cap)
    ids, total = torch.randint(300, (2, 2, 13), generator=torch.Generator().manual_seed(0)), 0
    for document in ids.flatten(0, 1):  # two in each row, with targets from the fourth token
        logits, theirs = (model(document[None, :-1]).logits[0, 3:, :300] for model in (student, teacher))
        kl = F.kl_div((logits / 2).log_softmax(-1), (theirs.detach() / 2).softmax(-1), reduction="sum")
        total += 0.25 * F.cross_entropy(logits, document[4:], reduction="sum") + 0.75 * 2**2 * kl
    total.backward()

    targets = ids[..., 1:].masked_fill(torch.arange(12) < 3, core.IGNORE)
    rows = zip(ids[..., :-1].flatten(1).numpy(), targets.flatten(1).numpy(), strict=True)
    batch = core.Batch.of([core.Row(*row, np.arange(24) % 12) for row in rows])
    ours = open_model("student").model.for_training(32, packed=True)
    loss = objective_of(open_model("teacher").model, teacher_weight=0.75, teacher_temperature=2)(ours, batch)
    loss.total.backward()
    assert loss.count == 36 and loss.total.item() == pytest.approx(total.item(), rel=1e-5)
    assert (0.25 * loss.metrics["cross_entropy"] + 3 * loss.metrics["kl"]).item() == pytest.approx(
        total.item(), rel=1e-5
    )
    grads = {name.removeprefix("model."): weight.grad for name, weight in ours.network.named_parameters()}
    expected = {name.removeprefix("model."): weight.grad for name, weight in student.named_parameters()}
    torch.testing.assert_close(grads, expected, atol=2e-4, rtol=1e-3)


def some_batch():
    ids = np.random.default_rng(0).integers(61, size=(4, 33))
    return core.Batch.of([core.Row(row[:-1], row[1:]) for row in ids])


def test_neither_models_logits_are_ever_whole(monkeypatch):
    patch_everywhere("loss_chunk_size", lambda *_: 10, monkeypatch.setattr)
    student, objective, n_rows = (
        lively_model(vocab_size=61),
        objective_of(lively_model(vocab_size=61, n_layer=3)),
        set(),
    )

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (61,):
                n_rows.add(result.numel() // 61)
            return result

    with Watch():
        objective(student, some_batch()).total.backward()
    assert n_rows == {10, 8, 32}  # chunks, and an output matrix


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_give_nearly_the_same_gradient(dtype):
    teacher, grads = lively_model(n_layer=3), []
    for name in ("float32", dtype):
        student = lively_model()
        student.criterion.grad_scale = torch.tensor(8.0)
        with torch.autocast("cpu", getattr(torch, dtype), enabled=name == dtype):
            objective_of(copy.deepcopy(teacher), dtype=name)(student, some_batch()).total.backward()
        grads.append(torch.cat([weight.grad.flatten() for weight in student.parameters()]))
    assert (grads[0] - grads[1]).norm() < 0.1 * grads[0].norm()


def test_a_new_student_takes_the_teachers_tokenizer_and_resumes_only_with_that_teacher(base):
    Path("other.txt").write_text(prose(300, words="one two three four"))
    flags = TINY | {"data": "other.txt", "sample_every": 0, "teacher_weight": 1, "prime": False}
    pretrain.main(teacher=base, max_steps=20, **flags)
    assert load()["tokenizer"] == load(base)["tokenizer"]
    kl = column(read_log(), "train/kl")
    assert kl[-1] < kl[0] / 2 and column(read_log(), "train_loss") == pytest.approx(kl, abs=1e-4)
    with pytest.raises(core.UserError, match="lies in --out"):
        pretrain.main(teacher="out", overwrite=True, **flags)
    other = Path("out/inner")
    other.mkdir()
    (other / "best.pt").write_bytes(Path("out/best.pt").read_bytes())
    with pytest.raises(core.UserError, match=r"objective \(was distillation from teacher"):
        pretrain.main(teacher=other, max_steps=21, **flags)
    pretrain.main(out="out", max_steps=21)
    assert len(column(read_log(), "train/kl")) == 21


@pytest.mark.parametrize("recipe", [cpt, sft])
def test_a_base_that_teaches_itself_begins_with_no_divergence(base, recipe):
    data = write_jsonl("p.jsonl", [{"prompt": prose(1, n), "response": prose(1, n + 99)} for n in range(20)])
    recipe.main(base=base, teacher=base, data=data, out="out", max_steps=2, log_every=1, lr=0.01, sample_every=0, **CPU)
    first, second = column(read_log(), "train/kl")
    assert abs(first) < 1e-6 < second


def test_a_teacher_that_cannot_read_the_rows_is_refused_in_a_dry_run(base, text):
    hf_folder("hf", "llama")
    Path("hf/tokenizer.json").write_text(train_bpe([prose(100, words="one two three four five six seven eight")], 290))
    with pytest.raises(core.UserError, match="another vocabulary"):
        cpt.main(base=base, teacher="hf", data=text, dry_run=True, **CPU)
    with pytest.raises(core.UserError, match="give --seq_len=128"):
        pretrain.main(teacher=base, data=text, dry_run=True, **CPU)
