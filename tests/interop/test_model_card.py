"""The model card of an export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

import sft
from tests.helpers import CPU, hf_folder, load, read_log, train, write_jsonl
from tools import export


def card_of(ckpt, out="exported"):
    export.main(ckpt=ckpt, out=out)
    return ModelCard.load(Path(out, "README.md"))


def run_usage(card):
    exec(card.text.split("```")[1].removeprefix("python"), {})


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
    card = card_with(base=r"C:\secret\hf", data="https://me:secret@host,/secret/a", mix="/secret/a=1,host=2")
    assert "| Base model | hf |\n| Data | host, a |\n| Mix | a=1,host=2 |" in card.text
    sources = [{"path": "acme/chats"}, {"path": "acme/unused", "weight": 0}]
    assert card_with(sources=json.dumps(sources)).data.datasets == ["acme/chats"]


def test_a_card_is_renewed_until_the_user_edits_it(capsys):
    readme = Path("exported/README.md")
    hf_folder("hf", "llama")
    assert "| Converted from | hf |" in card_of("hf").text
    assert "| Converted from | other |" in card_of(shutil.copytree("hf", "other")).text
    for theirs in (readme.read_bytes().replace(b"tags", b"license: mit\ntags"), "# Café\r\n".encode("cp1252")):
        readme.write_bytes(theirs)
        export.main(ckpt="hf", out="exported")
        assert readme.read_bytes() == theirs and "which is yours" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        "[a](b) ![c](d) <img src=x onerror=y> <!-- &amp; `e` *f* _g_ ~~h~~ $i$ {j} :k: www.l.org #",
        "a\n\n# b\r\n---\nlicense: mit\n```\nc\u2028\\|d|\\",
        "किताबें my_data-1.txt",
    ],
)
def test_a_name_stays_text(name):
    hf_folder(name, "llama")
    card = card_of(name, out=name + "!")
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    parts = MarkdownIt("js-default", {"html": True}).parse(card.text)
    lines = [part.children for part in parts if part.type == "inline" and part.children]
    assert {child.type for line in lines for child in line} == {"text"}
    texts = ["".join(child.content for child in line) for line in lines]
    assert (texts[0], texts[-1]) == (name + "!", name)
    (code,) = (part.content for part in parts if part.type == "fence")
    exec(code, {})
