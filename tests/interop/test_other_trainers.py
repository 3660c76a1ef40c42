"""The checkpoints of other trainers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import core
import pretrain
from interop.other_trainers import read_any_checkpoint
from tests.helpers import CPU, edit_json, load, open_model, sampled, train
from tests.interop.helpers import OLDER, SAMPLES, assert_reference_logits


@pytest.mark.parametrize("name", OLDER)
def test_older_formats_give_their_reference_logits_and_ids(name, capsys):
    assert_reference_logits(open_model(SAMPLES / name).model, name)
    expected = json.loads((SAMPLES / name).with_name("expected.json").read_text())
    (got,) = sampled(capsys, ckpt=SAMPLES / name, prompt=expected["prompt"], temperature=0, max_new_tokens=12)
    assert (got["prompt_ids"], got["ids"]) == (expected["prompt_ids"], expected["greedy_ids"])


@pytest.mark.parametrize("name", OLDER)
def test_older_formats_are_a_base_whose_result_needs_no_other_file(name, text, capsys):
    original = shutil.copytree((SAMPLES / name).parent, "original")
    with pytest.raises(core.UserError, match=f"--base=original/{Path(name).name} and another --out"):
        train(text, out=original)
    pretrain.main(base=original, data=text, max_steps=1, global_tokens=64, **CPU)
    shutil.rmtree(original)
    (got,) = sampled(capsys, prompt="the", max_new_tokens=2)
    assert (got["prompt_ids"][0] == 1) == name.startswith("fused_qkv")  # its documents begin with BOS


def test_bare_weights_with_prefixes_and_their_files_one_folder_up():
    shutil.copytree(SAMPLES / "fused_qkv", "run")
    Path("run/weights").mkdir()
    weights = load("run/model_best.pt")["model"]
    torch.save({"model": {f"module._orig_mod.{k}": v for k, v in weights.items()}}, "run/weights/model.pt")
    model, tokenizer, *_ = open_model("run/weights/model.pt")
    assert_reference_logits(model, OLDER[0])
    assert (tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id) == (0, 1, 2)


def test_a_bare_tensor_dictionary_asks_for_its_heads():
    torch.save(read_any_checkpoint(SAMPLES / OLDER[1])["model_state_dict"], "bare.pt")
    with pytest.raises(core.UserError, match="how many heads"):
        open_model("bare.pt")
    edit_json("config.json", n_heads=4)
    assert_reference_logits(open_model("bare.pt").model, OLDER[1])
