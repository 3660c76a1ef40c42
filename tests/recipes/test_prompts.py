"""sample.py with many prompts, stop strings and tools."""

import io
import json
import sys
import tracemalloc
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

import core
import sample
from inference.prompts import open_prompts
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import Reading
from loaders.encode.formats import with_format
from loaders.read.schema import Conversation
from loaders.read.source_flags import listed_sources
from tests.helpers import hf_folder, open_model, sampled, write_jsonl

TEXTS = ["the cat", "a dog sat on the", "café, “house”", "the cat"]
GREEDY = {"temperature": 0, "max_new_tokens": 9}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    hf_folder(folder, "llama", max_position_embeddings=512)
    template = with_format(open_model(folder).tokenizer, "chat").chat_template
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\n".join(TEXTS).encode()),
        ("p.txt", "\r\n\r\n".join([*TEXTS, ""]).encode("utf-16")),
        ("prompts", "\n".join([*TEXTS, " "]).encode("utf-8-sig")),
        ("p.csv", "".join(f'{n},"{text}"\n' for n, text in [("id", "Problem"), *enumerate(TEXTS)]).encode()),
        ("p.jsonl", "\n".join(json.dumps({"question": text, "answer": "4"}) for text in TEXTS).encode()),
        ("p.json", json.dumps(TEXTS).encode()),
        ("p.json", json.dumps([{"prompt": text} for text in TEXTS]).encode()),
    ],
)
def test_each_prompt_gets_the_line_that_it_would_get_alone(base, capsys, name, content):
    Path(name).write_bytes(content)
    expected = [line for text in TEXTS for line in sampled(capsys, ckpt=base, prompt=text, **GREEDY)]
    assert sampled(capsys, ckpt=base, prompts=name, batch_size=3, **GREEDY) == expected


def test_samples_come_together_with_log_probs_and_as_text(base, capsys):
    Path("p.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    flags = {"ckpt": base, "prompts": "p.txt", "num_samples": 2, "max_new_tokens": 5}
    got = sampled(capsys, log_probs=True, **flags)
    assert [line["prompt"] for line in got] == [text for text in TEXTS for _ in range(2)]
    assert all(len(line["log_probs"]) == len(line["ids"]) and max(line["log_probs"]) < 0 for line in got)
    for batch_size in (None, 1):
        one_prompt = sampled(capsys, **flags | {"prompts": "", "prompt": TEXTS[0], "batch_size": batch_size})
        assert [line["ids"] for line in one_prompt] == [line["ids"] for line in got[:2]]
    sample.main(device="cpu", **flags)
    assert capsys.readouterr().out == "---\n".join(f"{line['prompt']}{line['text']}\n" for line in got)


def test_min_p_near_one_is_greedy(base, capsys):
    for flags in ({}, {"batch_size": 1}):
        flags |= {"ckpt": base, "prompt": "the", "max_new_tokens": 9}
        assert (
            sampled(capsys, min_p=0.99999, **flags)
            == sampled(capsys, temperature=0, **flags)
            != sampled(capsys, **flags)
        )


@pytest.mark.parametrize("flags", [{}, {"batch_size": 2}])
def test_a_stop_string_is_never_shown(base, capsys, flags):
    flags = flags | {"ckpt": base, "prompt": "the", "max_new_tokens": 40, "num_samples": 2, "top_k": 5}
    whole = sampled(capsys, **flags)
    stop = whole[0]["text"][9:18]  # over several tokens
    got = sampled(capsys, stop=[stop], **flags)
    assert [line["text"] for line in got] == [line["text"].partition(stop)[0] for line in whole]
    assert got[0]["stop"] == "string"
    assert got[0]["ids"] == whole[0]["ids"][: len(got[0]["ids"])] != whole[0]["ids"]
    sample.main(stop=[stop], device="cpu", **flags)
    assert capsys.readouterr().out.startswith(f"the{got[0]['text']}\n---")


def test_conversations_and_tools_are_prompted_as_they_were_trained(chat_model, capsys, monkeypatch):
    chat, turns = ChatFormat(open_model(chat_model).tokenizer), [user("hot?"), assistant("yes"), user("why?")]

    def trained_prompt(messages, tools):
        (row,) = chat.encode(Conversation([*messages, assistant("x")], tools))
        return row.ids[: max(n for n in range(len(row.ids)) if row.is_target[n] and not row.is_target[n - 1])]

    other, system = {"type": "function", "function": {"name": "clock"}}, {"role": "system", "content": "Be brief."}
    sharegpt = [
        {"from": who, "value": turn["content"]} for who, turn in zip(("human", "gpt", "human"), turns, strict=True)
    ]
    rows = [{"messages": [*turns, assistant("sun")]}, {"conversations": sharegpt, "tools": [other]}, {"prompt": turns}]
    write_jsonl("p.jsonl", [*rows, {"instruction": "hot?", "input": "Oslo", "output": "no", "system": "Be kind."}])
    Path("tools.json").write_text(json.dumps([WEATHER]), encoding="utf-16")
    flags = {"ckpt": chat_model, "tools": "tools.json", "max_new_tokens": 2}
    got = sampled(capsys, prompts="p.jsonl", system="Be brief.", **flags)
    expected = [trained_prompt([system, *turns], [tool]) for tool in (WEATHER, other, WEATHER)]
    expected.append(trained_prompt([system | {"content": "Be kind."}, user("hot?\n\nOslo")], [WEATHER]))
    assert [line["prompt_ids"] for line in got] == expected
    assert got[1]["prompt"] == turns

    monkeypatch.setattr(sys, "stdin", io.StringIO("hot?\n/tool 30\n"))
    first, second = sampled(capsys, chat=True, **flags | {"tools": [WEATHER]})
    assert first["prompt_ids"] == trained_prompt(turns[:1], [WEATHER])
    assert second["prompt_ids"] == trained_prompt(
        [turns[0], assistant(first["text"]), {"role": "tool", "content": "30"}], [WEATHER]
    )


def test_a_chat_prints_only_its_responses_and_reset_forgets_them(chat_model, capsys, monkeypatch):
    flags = {"ckpt": chat_model, "chat": True, "prompt": "hot?"} | GREEDY
    monkeypatch.setattr(sys, "stdin", io.StringIO("why?\n\n/reset\nhot?\n"))
    first, second, again = sampled(capsys, **flags)
    assert first == again
    turns = [user("hot?"), assistant(first["text"]), user("why?")]
    assert second["prompt_ids"] == ChatFormat(open_model(chat_model).tokenizer).prompt_ids(turns)
    sys.stdin.seek(0)
    sample.main(device="cpu", **flags)
    assert capsys.readouterr().out == "".join(line["text"] + "\n" for line in (first, second, again))


def test_what_is_left_out_or_cut_is_said(base, capsys):
    Path("p.jsonl").write_text(
        '{"prompt": "a", "id": 1}\n{"prompt": ""}\nbroken\n' + json.dumps({"prompt": "a " * 200})
    )
    sample.main(ckpt=base, prompts="p.jsonl", skip_bad_rows=True, json=True, max_new_tokens=1)
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 2
    for note in ("unread columns: id", "1 dropped: empty prompt", "1 dropped: not valid JSON", "1 have over 128"):
        assert printed.err.count(note) == 1


def test_reading_prompts_takes_flat_memory():
    Path("p.txt").write_text(("word " * 200 + "\n") * 8000)
    sources = [replace(source, encoding="utf-8") for source in listed_sources("p.txt")]
    tracemalloc.start()
    assert sum(1 for _ in islice(open_prompts(sources, Reading()), 1000)) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("p.txt").stat().st_size / 4


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('{"prompt": "a"}\n{"title": "b"}', {}, "line 2: no known column for the prompt.*--prompt_field"),
        ('{"prompt": " "}', {}, "holds no prompts"),
        ("", {"prompt": "a"}, "--prompt and --prompts are both given"),
        ("", {"chat": True}, "leave out --prompts"),
        ("", {"log_probs": True}, "add --json"),
        ("", {"tools": "[{"}, "--tools is not valid JSON"),
        ("", {"tools": '[{"type": "function"}]'}, 'each with a "name"'),
        ("", {"tools": "[1]", "raw": True}, "leave out --raw"),
    ],
)
def test_a_mistake_is_found_before_the_model_is_loaded(content, flags, message):
    Path("p.jsonl").write_text(content)
    with pytest.raises(core.UserError, match=message):
        sample.main(ckpt="missing.pt", prompts="p.jsonl", **flags)
