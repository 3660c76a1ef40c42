"""An export names no local path, and no code that it lacks."""

import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import assert_same_logits, edit_json, hf_folder, some_ids
from tests.interop.helpers import local_paths_in, make_base, read
from tools import export

PHI_CODE = {
    "configuration_phi3.py": "import transformers\nclass Phi3Config(transformers.Phi3Config): pass\n",
    "modeling_phi3.py": "import transformers\nfrom .configuration_phi3 import Phi3Config\n"
    "class Phi3ForCausalLM(transformers.Phi3ForCausalLM): config_class = Phi3Config\n",
}


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """transformers imports a model's code as a package, which would outlive the folder that holds it."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    forget()
    yield
    forget()


@pytest.mark.usefixtures("own_modules")
@pytest.mark.parametrize("trusted", [False, True])
def test_a_model_like_phi_4_mini_loads_with_remote_code_allowed(trusted):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0]}
    shape = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 16, "tie_word_embeddings": True}
    reference, ids = hf_folder("hf", "phi3", rope_parameters=rope, **shape), some_ids(1, 40)
    classes = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit_json("hf/config.json", auto_map=classes | {"AutoTokenizer": "Xenova/gpt-4o"})
    edit_json("hf/tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_phi3.Tokenizer", None]})
    for name, source in PHI_CODE.items():
        Path("hf", name).write_text(source)
    export.main(ckpt="hf", out="model", dtype="f32", trust_remote_code=trusted)
    assert read("model/config.json").get("auto_map") == (classes if trusted else None)
    assert "auto_map" not in read("model/tokenizer_config.json")
    assert len(AutoTokenizer.from_pretrained("model", trust_remote_code=True)) == 300
    model = AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True)
    assert_same_logits(model(ids).logits, reference(ids).logits)


def test_the_paths_in_a_bases_files_are_left_out():
    make_base("gemma3")
    here = str(Path("hf").absolute())
    vision = read("hf/config.json")["vision_config"] | {"_name_or_path": here}
    edit_json("hf/config.json", _name_or_path=here, vision_config=vision, trained_on=[f"{here}/a.txt", "/think"])
    edit_json("hf/tokenizer_config.json", name_or_path=here, tokenizer_file=f"{here}/tokenizer.json")
    edit_json("hf/preprocessor_config.json", _name_or_path=here, auto_map={"AutoProcessor": f"{here}--code.Processor"})
    export.main(ckpt=here, out=Path("model").absolute())
    assert not local_paths_in("model")
    assert read("model/config.json")["trained_on"] == ["a.txt", "/think"]
    assert read("model/preprocessor_config.json") == {"size": {"height": 8, "width": 8}}
