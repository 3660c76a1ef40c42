"""Chat templates that lose text. Each here has the habit of a real one, and transformers gives the prompts."""

import datetime
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import core
import sft
from interop.tokenizer_files import tokenizer_config
from loaders.encode.chat import TEXT_CHANGED, ChatFormat
from loaders.encode.formats import with_format
from loaders.read.schema import Cells, recognise
from loaders.read.values import BadRow
from tests.helpers import BYTES, CPU, assert_same_weights, hf_folder, load, write_jsonl
from tests.loaders.helpers import TOOLS, reply, user
from training import tuning_data


def template(turn="m.content", only="true", opening=""):
    return (
        f"{{% for m in messages if {only} %}}<|im_start|>{{{{ m.role }}}}:{{{{ {turn} }}}}<|im_end|>{{% endfor %}}"
        f"{{{{ '<|im_start|>assistant:{opening}' if add_generation_prompt }}}}"
    )


ANSWER = "m.content.split('</think>')[-1].lstrip()"
OWN_THOUGHT = "'<think>\\n' ~ m.thinking ~ '\\n</think>\\n\\n' if m.role == 'assistant' and loop.last"
HABITS = {
    "keeps all": template(),
    "strips earlier thoughts": template(f"m.content if loop.last else {ANSWER}"),
    "strips every thought, and opens one": template(ANSWER, opening="<think>\\n"),
    "has a key for the last thought, and opens one": template(
        f"({OWN_THOUGHT} else '') ~ {ANSWER}", opening="<think>\\n"
    ),
    "trims": template("m.content | trim"),
    "drops tool results": template(only="m.role != 'tool'"),
    "drops the system prompt": template(only="m.role != 'system'"),
    "has the system prompt only in a last turn of the user's": template(
        "(messages[0].content if loop.last and m.role == 'user' else '') ~ m.content", only="m.role != 'system'"
    ),
    "drops the text beside a call": template("m.tool_calls | tojson if m.tool_calls else m.content"),
    "drops all calls but the first": template("m.content ~ (m.tool_calls[0] | tojson if m.tool_calls else '')"),
    "wants arguments as text": template("m.content + (m.tool_calls[0].function.arguments if m.tool_calls else '')"),
}
SYSTEM = {"role": "system", "content": "SYSTEM"}
CALLS = [{"function": {"name": "add", "arguments": {"a": "ARGUMENT"}}}]
TWO_CALLS = [*CALLS, {"function": {"name": "add", "arguments": {"a": "OTHER"}}}]
RESULT = {"role": "tool", "content": "RESULT"}
CONVERSATIONS = {
    "plain": ([SYSTEM, user("Q1"), reply("A1"), user("Q2"), reply("A2")], [["A1"], ["A2"]]),
    "thoughts by key": (
        [user("Q1"), reply("A1", thinking="T1"), user("Q2"), reply("A2", reasoning_content="T2")],
        [["T1\n</think>", "A1"], ["T2\n</think>", "A2"]],
    ),
    "thoughts in the text": (
        [user("Q1"), reply("<think>\nT1\n</think>\n\nA1"), user("Q2"), reply("<think>T2</think>A2")],
        [["T1", "</think>", "A1"], ["T2", "</think>", "A2"]],
    ),
    "code": ([user("Q1"), reply("    a = 1\n    b = 2"), user("Q2"), reply("A2")], [["    a = 1\n    b"], ["A2"]]),
    "tools": (
        [SYSTEM, user("Q1"), reply("A1", tool_calls=CALLS), RESULT, reply("A2")],
        [["A1", "ARGUMENT"], ["A2"]],
    ),
    "tools, called twice after a thought": (
        [user("Q1"), reply("", tool_calls=TWO_CALLS, thinking="T1"), RESULT, RESULT, user("Q2"), reply("A2")],
        [["T1", "ARGUMENT", "OTHER"], ["A2"]],
    ),
}
THEIRS = transformers.PreTrainedTokenizerFast(tokenizer_object=replace(BYTES).backend)


def encoded(source, messages, **columns):
    chat = ChatFormat(with_format(replace(BYTES, chat_template=source), "chat"))
    return chat, chat.encode(recognise(Cells({"messages": messages} | columns), prefer_text=False))


def their_prompt(source, messages, tools):
    return THEIRS.apply_chat_template(messages, tools, chat_template=source, add_generation_prompt=True, tokenize=False)


def prompts_and_targets(rows):
    def text(ids):
        return BYTES.backend.decode(ids, skip_special_tokens=False)

    for ids, is_target, _ in rows:
        edges = [n for n, marked in enumerate([*is_target, False]) if n and marked != is_target[n - 1]]
        yield from (
            (text(ids[:start]), text(ids[start:stop])) for start, stop in zip(edges[::2], edges[1::2], strict=True)
        )


@pytest.mark.parametrize("kind", CONVERSATIONS)
@pytest.mark.parametrize("habit", HABITS)
def test_every_part_survives_and_each_target_follows_the_prompt_of_sampling_and_of_an_export(habit, kind):
    given, expected = CONVERSATIONS[kind]
    tools = TOOLS if kind.startswith("tools") else None
    chat, rows = encoded(HABITS[habit], given, tools=tools)
    messages = recognise(Cells({"messages": given}), prefer_text=False).messages
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    exported = tokenizer_config(chat.tokenizer, 64)["chat_template"]
    for (prompt, target), parts, turn in zip(prompts_and_targets(rows), expected, turns, strict=True):
        assert [target.count(part) for part in (*parts, "<|im_end|>")] == [1] * (len(parts) + 1)
        assert all(m["content"] in prompt for m in messages[:turn] if m["role"] != "assistant")
        opened = prompt.rpartition("assistant:")[2] + target
        assert opened.count("<think>") == opened.count("</think>") <= 1
        assert not tools or json.dumps(tools) in prompt
        assert prompt == BYTES.backend.decode(chat.prompt_ids(messages[:turn], tools=tools), skip_special_tokens=False)
        assert prompt == their_prompt(exported, messages[:turn], tools)
        if kind in ("code", "thoughts in the text") and "has a key" not in habit:
            assert prompt == their_prompt(HABITS[habit], messages[:turn], None)


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (template(only="m.role != 'user' or loop is defined"), "plain", r"leaves out the text of turn \d \(user\)"),
        (template(ANSWER, opening="<think></think>"), "thoughts by key", "prompts for an answer with no thought"),
    ],
)
def test_what_cannot_be_fixed_is_refused(source, kind, message):
    with pytest.raises(BadRow, match=f"{message}.*--chat_template"):
        encoded(source, CONVERSATIONS[kind][0])


@pytest.mark.parametrize("said", ["Wrap it in <think>x</think> tags.", "End with </think> and answer."])
def test_a_response_that_mentions_the_tags_is_whole(said):
    _, rows = encoded(HABITS["strips earlier thoughts"], [user("Q"), reply(said), user("R"), reply("A")])
    assert [target for _, target in prompts_and_targets(rows)] == [f"{said}<|im_end|>", "A<|im_end|>"]


def test_text_that_a_template_changes_is_counted():
    _, (row,) = encoded(template("m.content[:20]"), [user("Q" * 30), reply("A")])
    assert row.cuts == (TEXT_CHANGED,)


@pytest.fixture
def chats():
    return write_jsonl("a.jsonl", [{"messages": [user(f"{n}?"), reply("a cat")]} for n in range(30)])


@pytest.mark.parametrize("given", ["mine.jinja", "tokenizer_config.json", "chatml"])
def test_another_template_is_trained_on_and_kept_and_gets_its_tokens(chats, given, capsys):
    hf_folder("hf", "llama")
    tokenizer = Path("hf/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text("utf-8").replace("<|im_", "<|other_"), "utf-8")
    Path("hf/chat_template.jinja").write_text("{{ raise_exception('not this one') }}")
    Path("mine.jinja").write_text(template(), "utf-16")
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": template()}))
    sft.main(base="hf", data=chats, chat_template=given, max_steps=1, sample_every=0, export_hf=False, **CPU)
    kept = load("out/sft/best.pt")["tokenizer"]
    assert "[[a cat<|im_end|>]]" in capsys.readouterr().out
    assert (kept["chat_template"] == template(), kept["extra_stop_ids"]) == (given != "chatml", (301,))


def test_a_run_whose_template_writes_the_date_resumes_on_another_day_with_no_cache(base, chats, monkeypatch, capsys):
    def run_on(day, **flags):
        today = classmethod(lambda cls: cls(2030, 1, day))
        monkeypatch.setattr(tuning_data, "date", type("date", (datetime.date,), {"today": today}))
        flags = CPU | {"schedule": "constant", "warmup_steps": 0, "sample_every": 0} | flags
        sft.main(base=base, data=chats, chat_template="dated.jinja", **flags)

    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + template())
    run_on(1, max_steps=4, out="whole")
    assert "| 01 Jan 2030<|im_start|>" in capsys.readouterr().out
    run_on(1, max_steps=2)
    Path("moved").mkdir()
    shutil.copy("out/sft/last.pt", "moved")
    run_on(2, max_steps=4, out="resumed", resume_from="moved")
    assert_same_weights("whole/last.pt", "resumed/last.pt")

    older = load("out/sft/last.pt")  # as if from before the date was kept
    del older["resume"]["choices"]
    torch.save(older, "out/sft/last.pt")
    with pytest.raises(core.UserError, match=r"differs in data(.|\n)*--base=out/sft/last\.pt"):
        run_on(2, max_steps=4, template_date="2030-01-05")
    for name in (".lock", "last.pt"):
        os.utime(Path("out/sft", name), (0, datetime.datetime(2030, 1, 1 + (name == "last.pt"), 12).timestamp()))
    run_on(3, max_steps=4)
    assert_same_weights("whole/last.pt", "out/sft/last.pt")
