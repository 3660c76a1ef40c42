"""Exporting a LoRA adapter for peft."""

import re
import shutil
from pathlib import Path

import peft
import pytest
import torch

import core
import cpt
import sft
from tests.helpers import assert_same_logits, hf_folder, open_model, sampled, small_tokenizer, some_ids, train
from tests.interop.helpers import LORA, local_paths_in, logits_of, without_chatml_tokens
from tools import export

pytestmark = pytest.mark.usefixtures("lora_data")


@pytest.mark.parametrize(
    ("family", "tied", "form"),
    [("llama", False, "plain"), ("qwen3", True, "chat"), ("qwen2", False, "chat"), ("gpt2", True, "chat")],
)
def test_peft_gives_an_exported_adapters_logits_and_so_do_we(family, tied, form, capsys):
    base = hf_folder("hf", family, tie_word_embeddings=tied)
    without_chatml_tokens()
    sft.main(**LORA, format=form)
    for _ in range(2):  # the second replaces the first
        export.main(ckpt="out", out="adapter", adapter=True)
    ids = torch.cat([some_ids(1, 9), torch.tensor([[300, 5, 301, 6]] if form == "chat" else [[5]])], 1)
    expected = logits_of("out", ids)
    assert not torch.allclose(expected[:, :9, :300], base(ids[:, :9]).logits, atol=0.1)
    assert ("trainable_token_indices" in Path("adapter/adapter_config.json").read_text()) == (form == "chat")

    snippet = {}
    exec(re.search("```python\n(.*)```", Path("adapter/README.md").read_text(), re.DOTALL)[1], snippet)
    assert_same_logits(snippet["model"](ids).logits, expected)
    assert_same_logits(logits_of("adapter", ids), expected)
    greedy = {"prompt": "the", "temperature": 0, "max_new_tokens": 5}
    assert sampled(capsys, ckpt="adapter", **greedy) == sampled(capsys, ckpt="out", **greedy)
    stop_ids = open_model("out").tokenizer.stop_ids
    assert snippet["model"].get_base_model().generation_config.eos_token_id == (stop_ids if form == "chat" else 0)
    Path("adapter/generation_config.json").unlink()  # as when peft saves it again
    assert open_model("adapter").tokenizer.stop_ids == stop_ids


@pytest.mark.parametrize("base", ["ours", "ours/latest", "hf"])
def test_an_adapter_keeps_a_base_of_ours_that_trains_on(base, text):
    small_tokenizer(".")
    Path("tokenizer.json").write_text(Path("tokenizer.json").read_text("utf-8").replace("<|im_", "<|no_"), "utf-8")
    flags = {"out": "ours", "vocab_size": 320, "tokenizer": "tokenizer.json", "schedule": "constant", "lr": 0.01}
    train(text, max_steps=2, **flags)
    export.main(ckpt="ours", out="hf" if base == "hf" else "ours/step-000002")  # without the 20 rows of padding
    Path("ours/latest").symlink_to("step-000002")
    sft.main(**LORA | {"base": Path(base).absolute(), "export_hf": False}, format="chat")
    export.main(ckpt="out", out=Path("models/adapter").absolute(), adapter=True)
    ids = torch.cat([some_ids(1, 9), torch.tensor([[300, 5, 301, 6]])], 1)
    expected = logits_of("out", ids)[..., :302]
    train(text, max_steps=4, **flags)
    export.main(ckpt="ours/last.pt", out="hf" if base == "hf" else "ours/step-000002")
    shutil.rmtree("out")
    model = peft.AutoPeftModelForCausalLM.from_pretrained("models/adapter", dtype=torch.float32)
    assert_same_logits(model(ids).logits, expected)
    assert_same_logits(logits_of("models/adapter", ids)[..., :302], expected)
    assert not local_paths_in("models")
    with pytest.raises(core.UserError, match="stays as it is"):
        export.main(ckpt="ours", out="models/adapter/base")


def test_what_an_adapter_cannot_hold_is_refused():
    hf_folder("hf", "llama")
    cpt.main(**LORA, rope_theta=1e5)
    for flags, message in [
        ({"ckpt": "out"}, "changed its base's RoPE"),
        ({"ckpt": "hf"}, "holds no LoRA weights"),
        ({"ckpt": "out", "out": "a.gguf"}, "writes a PEFT folder"),
    ]:
        with pytest.raises(core.UserError, match=message):
            export.main(**{"out": "adapter", "adapter": True} | flags)
