"""Models of transformers that our architecture cannot hold."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import core
import cpt
import pretrain
from tests.helpers import (
    CPU,
    ROOT,
    ListedRows,
    assert_same_weights,
    column,
    edit_json,
    hf_folder,
    open_model,
    read_log,
    run_settings,
    sampled,
    some_ids,
)
from tests.processes import Job

CHRONO = "sn38-nanochrono"


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "options", "chunked"),
    [
        ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, True),
        (CHRONO, {"smear": False, "final_logit_softcapping": 2.0}, True),
        ("gemma2", {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0}, True),
        ("granite", {"logits_scaling": 3.0}, False),
        ("phi", {}, False),
    ],
)
def test_a_packed_step_has_the_gradient_of_the_models_own_forward_on_each_document(family, options, chunked, capsys):
    reference, ids = hf_folder("hf", family, **options), some_ids(1, 21)
    for document in (ids[:, :9], ids[:, 8:]):
        logits = reference(document[:, :-1]).logits[0]
        (F.cross_entropy(logits, document[0, 1:], reduction="sum") / 20).backward()

    model = open_model("hf").model.for_training(20, packed=True)
    warnings = capsys.readouterr().err
    assert ("its own are used" not in warnings, "LEAK" in warnings) == (chunked, False)
    rows = ListedRows([core.Row(ids[0, :-1].numpy(), ids[0, 1:].numpy(), np.r_[0:8, 0:12])])
    settings = run_settings(seq_len=20, global_tokens=20, grad_clip=0, activation_checkpointing=True)
    got = {}
    with core.Run(model, None, rows, settings) as training:
        training._optimizer.step = lambda *_, **__: got.update(gradients(model.network))
        for _ in training:
            training.train_step()
    torch.testing.assert_close(got, gradients(reference), atol=1e-5, rtol=1e-4)


def test_a_leak_through_a_gate_that_is_still_zero_is_measured_and_avoided(capsys):
    reference = hf_folder("hf", CHRONO)
    reference.model.gate.data.zero_()
    reference.save_pretrained("hf")
    model = open_model("hf").model.for_training(20, packed=True)
    printed = capsys.readouterr()
    assert "each document runs in its own row" in printed.out and "LEAK" not in printed.err
    torch.testing.assert_close(model.network.state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "cache_takes"), [("gpt2", "new"), (CHRONO, "all")])
def test_cached_sampling_equals_the_models_own_forward(family, cache_takes, capsys):
    reference = hf_folder("hf", family)
    (got,) = sampled(capsys, ckpt="hf", prompt="the cat sat", temperature=0, max_new_tokens=10)
    logits = reference(torch.tensor([got["prompt_ids"] + got["ids"][:-1]])).logits[0]
    assert logits[len(got["prompt_ids"]) - 1 :].argmax(-1).tolist() == got["ids"]
    assert open_model("hf").model._cache_takes == cache_takes


def test_a_transformers_model_resumes_exactly_and_its_checkpoint_stands_alone(text, capsys):
    hf_folder("hf", "gpt2")  # tied, with dropout
    flags = CPU | {"base": "hf", "data": text, "seq_len": 16, "global_tokens": 64, "schedule": "constant"}
    for out, steps in (("whole", 4), ("out", 2), ("out", 4)):
        pretrain.main(out=out, max_steps=steps, **flags)
    assert_same_weights("whole/last.pt", "out/last.pt")
    with pytest.raises(core.UserError, match="context of 128"):
        pretrain.main(**flags | {"seq_len": 256})
    shutil.rmtree("hf")
    assert sampled(capsys, prompt="the")[0]["ids"]
    model = open_model("out").model
    assert model.head is model.network.get_input_embeddings().weight


def test_a_registered_architecture_trains_on_two_ranks_as_on_one(text):
    hf_folder("hf", CHRONO)
    flags = CPU | {"base": "hf", "data": text, "seq_len": 16, "global_tokens": 64, "max_steps": 3, "log_every": 1}
    pretrain.main(**flags)
    Job("pretrain", 2, out="two", import_module="sn38.architectures", **flags).wait()
    assert column(read_log("two"), "train_loss") == pytest.approx(column(read_log(), "train_loss"), abs=1e-4)


def test_remote_code_runs_only_when_trusted_also_from_our_checkpoint(text, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    hf_folder("hf", CHRONO)
    source = (ROOT / "tests/stand_ins/sn38/architectures.py").read_text().replace(CHRONO, "homemade")
    Path("hf/mine.py").write_text(source + "\nopen('ran', 'w').close()\n")
    classes = {"AutoConfig": "mine.ChronoConfig", "AutoModelForCausalLM": "mine.Chrono"}
    edit_json("hf/config.json", model_type="homemade", auto_map=classes)
    with pytest.raises(core.UserError, match="--trust_remote_code"):
        open_model("hf")
    assert not Path("ran").exists()
    pretrain.main(base="hf", data=text, max_steps=1, global_tokens=128, trust_remote_code=True, **CPU)
    shutil.rmtree("hf")
    with pytest.raises(core.UserError, match="--trust_remote_code"):
        open_model("out")
    assert type(open_model("out", trust_remote_code=True).model.network).__name__ == "Chrono"


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_kernel_that_a_config_names_is_not_downloaded(text, dry_run, monkeypatch, capsys):
    hf_folder("hf", "gpt2")
    edit_json("hf/config.json", attn_implementation="kernels-community/flash-attn2")
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("fetched"))
    cpt.main(base="hf", data=text, max_steps=1, eval_tokens=64, export_hf=False, dry_run=dry_run, **CPU)
    assert "may be code to download" in capsys.readouterr().err
    assert dry_run or open_model("out/cpt").model.module.config._attn_implementation == "sdpa"
