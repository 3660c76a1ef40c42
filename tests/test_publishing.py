"""What an export needs to be shared: a pad token, a model card and an upload. Only a Hub on loopback is used."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForCausalLM, AutoTokenizer

import core
import sft
from tests.helpers import (
    CPU,
    ROOT,
    assert_same_logits,
    edit_json,
    hf_folder,
    load,
    open_model,
    some_ids,
    train,
    write_jsonl,
)
from tests.mock_hub import mock_hub
from tests.processes import forked
from tools import export


def card_of(ckpt, out="exported"):
    export.main(ckpt=ckpt, out=out)
    return ModelCard.load(Path(out, "README.md"))


def run_usage(card):
    exec(card.text.split("```")[1].removeprefix("python"), {})


def test_padded_batches_generate_as_single_prompts_do_and_the_pad_is_forgotten_on_loading(base):
    export.main(ckpt=base, out="exported", dtype="f32")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")
    before, after = open_model(base).tokenizer, open_model("exported").tokenizer
    assert tokenizer.get_vocab() == before.backend.get_vocab()

    def continued(*prompts):
        inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=4)[:, -4:].tolist()

    assert continued("the", "a dog sat on the") == continued("the") + continued("a dog sat on the")
    assert (after.pad_id, after.stop_ids) == (None, before.stop_ids)
    assert model.config.pad_token_id is None  # or the embedding of EOS would get no gradient
    np.array([5, before.eos_id, 6], "<u2").tofile("ids.bin")
    rows = core.Windows.for_model([core.Span(Path("ids.bin"), "<u2", 0, 3)], None, after, seq_len=2)
    assert rows[0].targets.tolist() == [before.eos_id, 6]


def test_a_card_has_the_facts_of_the_run_and_no_local_path(base):
    card = card_of(base)
    n_parameters = AutoModelForCausalLM.from_pretrained("exported").num_parameters()
    facts = [f"{load(base)['val_loss']:.4f}", f"{n_parameters:,}", f"{60 * 512:,}", "60", "muon", "qwen3", "story.txt"]
    assert [fact for fact in facts if f"| {fact} |" not in card.text] == []
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    assert base.parent.parent.name not in card.content
    run_usage(card)


def test_only_hub_ids_are_linked_and_a_chat_model_is_used_by_its_template(base, monkeypatch):
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "the " * n, "response": "a cat"} for n in range(1, 6)])
    sft.main(base=base, data=pairs, format="chat", max_steps=1, **CPU)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "cache")
    for name in ("models--acme--small", "datasets--acme--chats", "datasets--acme--unused"):
        Path("cache", name).mkdir(parents=True)
    data = "acme/chats,secret/books,/secret/a|b.txt,https://host/c.txt?key=secret"
    edit_json("out/sft/settings.json", base="acme/small", data=data)
    card = card_of("out/sft")
    assert (card.data.base_model, card.data.datasets) == ("acme/small", ["acme/chats"])
    assert r"| acme/chats, books, a\|b.txt, c.txt |" in card.text and "secret" not in card.content
    assert "apply_chat_template" in card.text
    run_usage(card)
    edit_json("out/sft/settings.json", data="acme/chats,acme/unused", mix="chats=1,unused=0")
    assert card_of("out/sft").data.datasets == ["acme/chats"]
    edit_json("out/sft/settings.json", data="", mix="", sources=json.dumps([{"path": "acme/chats"}]))
    assert card_of("out/sft").data.datasets == ["acme/chats"]


def test_the_files_of_another_run_stay_out_of_the_card(text):
    train(text, max_steps=2, keep_every=1)
    train(shutil.copy(text, "other.txt"), max_steps=2, lr=1e-4, seed=1, out="other")
    edit_json("other/settings.json", seed=1337)
    for name in ("best.pt", "last.pt", "step_1.pt"):
        assert "story.txt" in card_of(f"out/{name}").text
        assert "| Data" not in card_of(shutil.copy(f"out/{name}", "other/copy.pt")).text
    assert "| 128 |" in card_of("out/step_1.pt").text  # the tokens until that step


def test_a_card_is_renewed_until_the_user_edits_it(base, capsys):
    readme = Path("exported/README.md")
    assert "Validation loss" in card_of(base).text
    assert "Validation loss" not in card_of(base.with_name("last.pt")).text
    for theirs in (readme.read_bytes().replace(b"tags", b"license: mit\ntags"), "# Café\r\n".encode()):
        readme.write_bytes(theirs)
        export.main(ckpt=base, out="exported")
        assert readme.read_bytes() == theirs and "which is yours" in capsys.readouterr().out
    readme.write_bytes(b"caf\xe9")
    with pytest.raises(core.UserError, match="not UTF-8"):
        export.main(ckpt=base, out="exported")


def pushed(env, token="hf_writes", ok=True, **flags):
    assert env["HF_ENDPOINT"].startswith("http://127.0.0.1:")
    flags = {"ckpt": "hf", "out": "exported", "dtype": "f32", "push_to_hub": "me/tiny"} | flags
    flags |= {name: Path(flags[name]).resolve() for name in ("ckpt", "out") if "/" not in flags[name]}
    words = [sys.executable, "-m", "tools.export", *(f"--{name}={value}" for name, value in flags.items())]
    done = forked(words, ok=ok, env=env | {"HF_TOKEN": token}, cwd=ROOT)
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def test_an_upload_is_private_and_loads_back_with_the_same_logits():
    reference, ids = hf_folder("hf", "llama"), some_ids(2, 9)
    with mock_hub({}) as env:
        assert "Created me/tiny as a private repository" in pushed(env)
        assert Path("hub/me/tiny/.private").exists()
        assert 'from_pretrained("me/tiny")' in Path("hub/me/tiny/README.md").read_text()
        pushed(env, ckpt="me/tiny", out="again.gguf", push_to_hub="me/gguf")
    assert Path("hub/me/gguf/again.gguf").read_bytes() == Path("again.gguf").read_bytes()
    (snapshot,) = Path("hf_home/hub/models--me--tiny/snapshots").iterdir()
    with torch.no_grad():
        assert_same_logits(AutoModelForCausalLM.from_pretrained(snapshot)(ids).logits, reference(ids).logits)


def test_a_repository_that_exists_keeps_its_visibility_and_the_users_card():
    hf_folder("hf", "llama")
    Path("theirs").mkdir()
    for name in ("README.md", "chat_template.jinja"):
        Path("theirs", name).write_text("mine")
    with mock_hub({"me/tiny": "theirs"}) as env:
        said = pushed(env)
    assert "PUBLIC" in said and "still has chat_template.jinja" in said and "Created" not in said
    assert Path("theirs/README.md").read_text() == "mine" and Path("theirs/model.safetensors").exists()


def test_a_push_that_cannot_work_is_refused_first_and_one_that_fails_leaves_the_export():
    with mock_hub({}, failure=lambda path: 403 * ("/commit/" in path)) as env:  # there is no model to load yet
        assert "user/name" in pushed(env, ok=False, push_to_hub="tiny")
        assert "there is none" in pushed(env, "", ok=False)
        assert "refuses the token" in pushed(env, "hf_expired", ok=False)
        assert "may only read" in pushed(env, "hf_reads", ok=False)
        assert "begin --push_to_hub with me/" in pushed(env, ok=False, push_to_hub="you/tiny")
        hf_folder("hf", "llama")
        assert "The export stays in" in pushed(env, ok=False)
    assert "check the network" in pushed(env, ok=False)
    assert open_model("exported").tokenizer
