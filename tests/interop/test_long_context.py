"""RoPE is scaled for a longer context."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import core
import cpt
import pretrain
from runtime.checkpoint import FORMAT_KEY
from tests.helpers import CPU, assert_same_logits, hf_folder, load, open_model, some_ids
from tools import export

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 300.0}


@pytest.mark.parametrize(
    ("rope", "is_ours"), [(YARN, True), (YARN | {"rope_theta": 1e6}, True), (YARN | {"beta_fast": 8}, False)]
)
def test_a_base_with_yarn_gives_the_logits_of_transformers(rope, is_ours):
    reference = hf_folder("hf", "qwen3", rope_parameters=rope, max_position_embeddings=512, head_dim=16)
    model, ids = open_model("hf").model, some_ids(1, 300)
    assert isinstance(model, core.Transformer) == is_ours
    assert_same_logits(model(ids)[0], reference(ids).logits)


@pytest.mark.parametrize("recipe", [pretrain, cpt])
def test_a_stretched_base_trains_on_longer_rows_and_exports_as_it_computes(recipe, text):
    hf_folder("hf", "llama")
    flags = CPU | {"base": "hf", "data": text, "out": "out", "seq_len": 512, "global_tokens": 512, "eval_tokens": 512}
    flags |= {"max_steps": 1, "sample_every": 0}
    with pytest.raises(core.UserError, match="context of 128: raise it past 4"):
        recipe.main(yarn_factor=2, **flags)
    recipe.main(yarn_factor=4, rope_theta=300, **flags)
    export.main(out="folder", dtype="f32")
    config, ids = json.loads(Path("folder/config.json").read_text()), some_ids(1, 300)
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == YARN
    theirs = AutoModelForCausalLM.from_pretrained("folder")(ids).logits
    torch.testing.assert_close(theirs, open_model("out").model(ids)[0], atol=1e-3, rtol=0)  # angles round otherwise
    assert load("out/best.pt")[FORMAT_KEY] == 3  # the release would ignore `yarn`
    with pytest.raises(core.UserError, match=r"differs in .*yarn"):
        recipe.main(rope_theta=300, **flags)
