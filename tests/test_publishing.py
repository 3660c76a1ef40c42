"""What an export needs to be shared: a pad token, a model card and an upload. Only a Hub on loopback is used."""

import json
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants, snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import core
import sft
from interop.tokenizer_files import load_tokenizer
from tests.helpers import (
    CPU,
    assert_same_logits,
    hf_folder,
    load,
    open_model,
    read_log,
    some_ids,
    train,
    write_jsonl,
)
from tests.mock_hub import mock_hub
from tools import export


def card_of(ckpt, out="exported"):
    export.main(ckpt=ckpt, out=out)
    return ModelCard.load(Path(out, "README.md"))


def run_usage(card):
    exec(card.text.split("```")[1].removeprefix("python"), {})


def test_padded_batches_generate_as_single_prompts_do_and_the_pad_is_forgotten_on_loading():
    hf_folder("hf", "llama")
    export.main(ckpt="hf", out="exported", dtype="f32")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("exported"), AutoTokenizer.from_pretrained("exported")
    before = open_model("hf").tokenizer
    assert tokenizer.get_vocab() == before.backend.get_vocab()

    def continued(*prompts):
        inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=4)[:, -4:].tolist()

    assert continued("the", "a dog sat on the") == continued("the") + continued("a dog sat on the")
    assert model.config.pad_token_id is None  # or the embedding of EOS would get no gradient
    tokenizer.save_pretrained("resaved")
    for after in (open_model("exported").tokenizer, load_tokenizer("resaved")):
        assert (after.pad_id, after.stop_ids) == (None, before.stop_ids)


def test_a_card_has_the_facts_of_its_own_run_and_no_local_path(text):
    train(text, max_steps=2, keep_every=1, vocab_size=290)
    card = card_of("out")
    n_parameters, loss = AutoModelForCausalLM.from_pretrained("exported").num_parameters(), read_log()[-1]["val_loss"]
    facts = ["qwen3", f"{n_parameters:,}", "16 tokens", "story.txt", "2", "256", f"{float(loss):.4f}"]
    assert [line.split(" | ")[1][:-2] for line in card.text.splitlines() if line[:2] == "| " != line[2:4]] == facts
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    assert text.parent.name not in card.content
    run_usage(card)
    assert "| Steps | 1 |\n| Tokens, with any padding | 128 |" in card_of("out/step_1.pt").text
    assert "story.txt" in card_of(shutil.copy("out/last.pt", "moved.pt")).text
    other = load()
    other["run"]["data"] = "another's"
    torch.save(other, "out/last.pt")
    assert "| Data" not in card_of("out/best.pt").text
    Path("out/last.pt").write_text("damaged")
    assert "| Steps | 2 |" in card_of("out/best.pt").text


def test_only_hub_ids_are_linked_and_a_chat_model_is_used_by_its_template(monkeypatch):
    hf_folder("hf", "llama")
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "the " * n, "response": "a cat"} for n in range(1, 6)])
    sft.main(base="hf", data=pairs, format="chat", max_steps=1, sample_every=0, **CPU)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "cache")
    for name in ("models--acme--small", "datasets--acme--chats", "datasets--acme--unused"):
        Path("cache", name).mkdir(parents=True)

    def card_with(**settings):
        saved = load("out/sft/last.pt")
        saved["resume"]["settings"] = json.dumps(settings)
        torch.save(saved, "out/sft/last.pt")
        return card_of("out/sft")

    assert "| Base model | hf |\n| Data | pairs.jsonl |" in card_of("out/sft").text
    card = card_with(base="acme/small", data="acme/chats,secret/books/,/secret/a|b.txt,https://host/c.txt?key=secret")
    assert (card.data.base_model, card.data.datasets) == ("acme/small", ["acme/chats"])
    assert r"| acme/chats, books, a\|b.txt, c.txt |" in card.text and "secret" not in card.content
    assert "apply_chat_template" in card.text
    run_usage(card)
    card = card_with(data="acme/chats,acme/unused", mix="chats=1")
    assert card.data.datasets is None and "| Mix | chats=1 |" in card.text
    sources = [{"path": "acme/chats"}, {"path": "acme/unused", "weight": 0}]
    assert card_with(sources=json.dumps(sources)).data.datasets == ["acme/chats"]


def test_a_card_is_renewed_until_the_user_edits_it(capsys):
    readme = Path("exported/README.md")
    hf_folder("hf", "llama")
    assert "| Converted from | hf |" in card_of("hf").text
    assert "| Converted from | other |" in card_of(shutil.copytree("hf", "other")).text
    for theirs in (readme.read_bytes().replace(b"tags", b"license: mit\ntags"), "# Café\r\n".encode()):
        readme.write_bytes(theirs)
        export.main(ckpt="hf", out="exported")
        assert readme.read_bytes() == theirs and "which is yours" in capsys.readouterr().out
    readme.write_bytes(b"caf\xe9")
    with pytest.raises(core.UserError, match="not UTF-8"):
        export.main(ckpt="hf", out="exported")


@contextmanager
def hub_in_this_process(repositories, **options):
    """huggingface_hub reads its environment on import, so its constants are set instead."""
    lookup = socket.getaddrinfo

    def only_loopback(host, *arguments, **keywords):
        assert host == "127.0.0.1"
        return lookup(host, *arguments, **keywords)

    with mock_hub(repositories, **options) as env, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, env["HF_ENDPOINT"])
        values = {"ENDPOINT": env["HF_ENDPOINT"], "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        values |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (values | {"HF_HUB_CACHE": env["HF_HOME"], "HF_TOKEN_PATH": "no_token"}).items():
            patch.setattr(constants, name, value)
        patch.setenv("HF_TOKEN", "hf_writes")
        yield patch


def push(**flags):
    export.main(**{"ckpt": "hf", "out": "exported", "dtype": "f32", "push_to_hub": "me/tiny"} | flags)


def test_an_upload_is_private_and_loads_back_with_the_same_logits(capsys):
    reference, ids = hf_folder("hf", "llama"), some_ids(2, 9)
    with hub_in_this_process({}):
        push()
        assert "Created me/tiny as a private repository" in capsys.readouterr().out
        push(ckpt="me/tiny", out="again.gguf", push_to_hub="me/gguf")
        snapshot = snapshot_download("me/tiny")
    assert Path("hub/me/tiny/.private").exists()
    assert 'from_pretrained("me/tiny")' in Path("hub/me/tiny/README.md").read_text()
    assert Path("hub/me/gguf/again.gguf").read_bytes() == Path("again.gguf").read_bytes()
    with torch.no_grad():
        assert_same_logits(AutoModelForCausalLM.from_pretrained(snapshot)(ids).logits, reference(ids).logits)


def test_a_repository_that_exists_keeps_its_visibility_and_the_users_card(capsys):
    hf_folder("hf", "llama")
    Path("theirs").mkdir()
    for name in ("README.md", "chat_template.jinja"):
        Path("theirs", name).write_text("mine")
    with hub_in_this_process({"me/tiny": "theirs"}):
        push()
    said = "".join(capsys.readouterr())
    assert "PUBLIC" in said and "still has chat_template.jinja" in said and "Created" not in said
    assert Path("theirs/README.md").read_text() == "mine" and Path("theirs/model.safetensors").exists()


@pytest.mark.parametrize(
    ("token", "repository", "message"),
    [
        ("hf_writes", "tiny", "user/name"),
        ("hf_writes", "me/a..b", "not a repository's name"),
        ("hf_writes", "you/tiny", "begin --push_to_hub with me/"),
        ("", "me/tiny", "there is none"),
        ("hf_expired", "me/tiny", "refuses the token"),
        ("hf_reads", "me/tiny", "may only read"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_model_is_looked_for(token, repository, message):
    with hub_in_this_process({}) as patch, pytest.raises(core.UserError, match=message):
        patch.setenv("HF_TOKEN", token)
        push(push_to_hub=repository)


def test_a_push_that_fails_leaves_the_export():
    hf_folder("hf", "llama")
    hub = hub_in_this_process({}, failure=lambda path: 400 * ("/commit/" in path))
    with hub, pytest.raises(core.UserError, match=r"cannot push.*The export stays in exported"):
        push()
    assert open_model("exported").tokenizer
