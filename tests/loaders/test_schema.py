"""The shapes that records come in, and what they say is a target."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest

import core
from evals.choices import read_questions
from loaders.encode.examples import Reading
from loaders.encode.formats import with_format
from loaders.read.readers import Record
from loaders.read.source import Source
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, write_jsonl
from tests.loaders.helpers import FUNCTION, TOOLS, cached, reply, rows_in, user
from tools import prepare

SECOND_ONLY = "user:Q|assistant:bad|user:R|assistant:[good]|"


def read(row, *arguments, **reading):
    (text,) = rows_in(write_jsonl("a.jsonl", [row]), *arguments, **reading)
    return text


@pytest.mark.parametrize(
    "says", [{"weight": 0}, {"weight": 0.0}, {"Weight": "0"}, {"train": False}, {"loss": "False"}, {"masked": True}]
)
def test_a_turn_that_the_data_rules_out_is_only_context(says):
    row = {"messages": [user("Q"), reply("bad", **says), user("R"), reply("good"), user("S"), reply("bad", **says)]}
    assert read(row) == SECOND_ONLY
    assert read(row, train_on_prompt=True, conversations_only=False) == SECOND_ONLY
    assert read(row, with_format(BYTES, "plain")) == "Q bad<|endoftext|>R[ good<|endoftext|>]"


ASKED = [user("Q"), reply("bad"), user("R")]
SHAREGPT = [{"from": who, "value": text} for who, text in (("human", "Q"), ("gpt", "bad"), ("human", "R"))]
WHOLE = {"chosen": [*ASKED, reply("good")], "rejected": [*ASKED, reply("worse")]}
HH = "\n\nHuman: Q\n\nAssistant: bad\n\nHuman: R\n\nAssistant: "
PREFERENCES = [
    {"prompt": ASKED, "chosen": [reply("good")], "rejected": [reply("worse")]},
    {"prompt": ASKED, "chosen": "good", "rejected": "worse"},
    {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "x"}},
    {"messages": ASKED, "chosen": reply("good"), "rejected": reply("worse")},
    {"instruction": "R", "history": [["Q", "bad"]], "chosen": "good", "rejected": "worse"},
    {"chosen": HH + "good", "rejected": HH + "gone"},
    WHOLE,
    {"prompt": ASKED, "chosen": [user("R"), reply("good")], "rejected": [user("R"), reply("worse")]},
    WHOLE | {"conversation": [{"input": "Q", "output": "bad"}]},
    WHOLE | {"prompt": ASKED},
    WHOLE | {"prompt": "R", "messages": WHOLE["chosen"]},
    {name: json.dumps(turns) for name, turns in WHOLE.items()},
]


@pytest.mark.parametrize("row", PREFERENCES)
def test_preference_rows_are_refused_and_the_remedy_works(row):
    with pytest.raises(core.UserError, match=r"preference dataset.*--response_field=chosen"):
        read(row)
    assert read(row, response_field="chosen") == SECOND_ONLY


def test_two_texts_with_no_prompt_imply_what_they_share():
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert read(row, BYTES, response_field="chosen") == "The sky is[ blue.<|endoftext|>]"
    with pytest.raises(core.UserError, match="give --prompt_field"):
        read(row | {"riddle": "Its colour?"}, response_field="chosen")


@pytest.mark.parametrize("false", [False, "False", "FALSE", 0])
def test_a_row_labelled_false_is_dropped_and_counted(false):
    rows = [{"prompt": "Q", "completion": "bad", "label": false}, {"prompt": "Q", "completion": "good", "label": True}]
    assert rows_in(write_jsonl("a.jsonl", rows)) == ["user:Q|assistant:[good]|"]
    assert cached("a.jsonl").report.lines() == ["1 dropped: `label` is false"]


def test_a_label_that_is_a_class_drops_nothing():
    write_jsonl("a.jsonl", [{"question": "Q", "answer": "A", "label": 0}])
    assert cached("a.jsonl").report.lines() == ["unread columns: label"]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [67, 68, 69, 0], "labels": [-100, 68, 69, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": "[67, 68, 69]", "completion_mask": "[0, 1, 1]", "text": "abc"},
    ],
)
def test_token_ids_keep_their_labels_and_lose_their_padding(row):
    assert read(row) == "a[bc]"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 999]}, "999, outside this tokenizer's 259"),
        ({"messages": [user([{"type": "image_url", "image_url": "a"}]), reply("A")]}, "not text, but image_url"),
        ({"text": "a"}, "cpt.py"),
        ({"messages": [user("Q"), reply([{"text": "A", "train": False}])]}, "only a whole turn"),
        ({"messages": [user("a" * 2**21), reply("A")]}, "over 2,097,152 characters"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(row, message):
    with pytest.raises(core.UserError, match=message):
        read(row)


def test_labels_reach_pretraining_and_prepared_files():
    Path("tokenizer.json").write_text(BYTES.definition, "utf-8")
    rows = [{"input_ids": [9, 10 + n % 90, 100 + n // 90], "labels": [-100, -100, 100 + n // 90]} for n in range(200)]
    write_jsonl("a.jsonl", rows)
    with pytest.raises(core.UserError, match="--tokenizer"):
        prepare.main(data="a.jsonl")
    prepare.main(data="a.jsonl", tokenizer="tokenizer.json")
    ids, mask = np.fromfile("data/train.bin", "<u2"), np.fromfile("data/train_mask.bin", "u1")
    assert mask.tolist() == (ids >= 100).tolist()


CALL = {"name": "add", "arguments": {"a": 1}}
WITH_TOOLS = (
    f"system:<tools>\n{json.dumps(TOOLS)}\n</tools>|user:Q|assistant:[<tool_call>\n{json.dumps(CALL)}\n</tool_call>]|"
    'tool:{"sum": 1}|assistant:[A]|'
)
THINKING = "user:Q|assistant:[<think>\nT\n</think>\n\nA]|"
PLAIN = "user:Q|assistant:[A]|"
CHAT = [user("Q"), reply("A")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": ASKED, "completion": [reply("good")]}, SECOND_ONLY),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, PLAIN + "user:R|assistant:[B]|"),
        ({"instruction": "Q", "output": "A", "history": []}, PLAIN),
        *(({"messages": [user("Q"), reply("A", **{key: "T"})]}, THINKING) for key in ("reasoning_content", "thinking")),
        ({"messages": [user("Q"), reply("<think>\nT\n</think>\n\nA", reasoning_content="T")]}, THINKING),
        (
            {"messages": [user("Q"), reply([{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}])]},
            THINKING,
        ),
        ({"prompt": "Q", "response": "A", "thinking": "T T"}, THINKING.replace("T", "T T")),
        ({"data": {"messages": CHAT}}, PLAIN),
        ({"id": 7, "body": {"Messages": CHAT}}, PLAIN),
        ({"row": json.dumps({"prompt": "Q", "response": "A"})}, PLAIN),
        ({"dialog": CHAT}, PLAIN),
        (
            {
                "question": "Q",
                "answer": "A",
                "thinking": True,
                "contents": "a b",
                "functions": ["main"],
                "tools": "saw",
            },
            PLAIN,
        ),
        ({"question": "Q", "answer": "no", "label": False}, "user:Q|assistant:[no]|"),
        ({"input": json.dumps(CHAT), "output": "A"}, f"user:{json.dumps(CHAT)}|assistant:[A]|"),
        ({"prompt": '{"role": "user"}', "completion": "A"}, 'user:{"role": "user"}|assistant:[A]|'),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, PLAIN),
        ({"prompt": "Q", "response": '[{"role": "chef"}]'}, 'user:Q|assistant:[[{"role": "chef"}]]|'),
        (
            {
                "functions": [FUNCTION],
                "messages": [
                    user("Q"),
                    reply(None, function_call={"name": "add", "arguments": '{"a": 1}'}),
                    {"role": "function", "name": "add", "content": '{"sum": 1}'},
                    reply("A"),
                ],
            },
            WITH_TOOLS,
        ),
        (
            {
                "tools": [{"functionDeclarations": [FUNCTION]}],
                "contents": [
                    {"parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"functionCall": {"name": "add", "args": {"a": 1}}}]},
                    {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 1}}}]},
                    {"role": "model", "parts": [{"text": "A"}]},
                ],
            },
            WITH_TOOLS,
        ),
        (
            {
                "system_instruction": {"parts": [{"text": "S"}]},
                "contents": [
                    {"parts": "Q"},
                    {"role": "model", "parts": [{"text": "T", "thought": True}, {"text": "A"}]},
                ],
            },
            "system:S|" + THINKING,
        ),
    ],
)
def test_each_shape_that_people_have(row, expected):
    assert read(row) == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_a_file_whose_rows_are_wrapped_in_one_key(indent):
    Path("a.json").write_text(json.dumps({"version": 2, "data": [{"messages": CHAT}] * 2}, indent=indent))
    assert rows_in("a.json") == [PLAIN] * 2
    assert cached("a.json").report.lines() == ["unread beside the list of rows: version"]


def test_lines_that_are_bare_lists_of_turns():
    assert rows_in(write_jsonl("a.jsonl", [CHAT] * 2)) == [PLAIN] * 2


def tool_row(name, parameter, value):
    function = {"name": name, "parameters": {"type": "object", "properties": {parameter: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": name, "arguments": {parameter: value}}}
    return {
        "prompt": [user("It's\n“Q”")],
        "completion": [reply("", tool_calls=[call]), {"role": "tool", "content": "ok"}, reply("A")],
        "tools": [{"type": "function", "function": function}],
    }


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path)),
        ("a", lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path)),
        ("a.jsonl", lambda rows, path: datasets.Dataset.from_list(rows).to_json(path)),
        ("a.csv", lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path)),
        ("a.csv", lambda rows, path: pandas.DataFrame(rows).to_csv(path)),
        ("a.tsv", lambda rows, path: pandas.DataFrame(rows).map(json.dumps).to_csv(path, sep="\t")),
    ],
)
def test_nested_values_survive_the_tables_that_people_store_them_in(name, save):
    rows = [tool_row("stock", "item", {"kind": "jam"}), tool_row("oven", "heat", {"level": "high"})]
    save(rows, name)
    assert rows_in(name) == rows_in(write_jsonl("clean.jsonl", rows))


def test_filler_nulls_are_known_in_an_export_that_has_no_tools():
    rows = [tool_row("stock", "item", "jam"), tool_row("oven", "heat", "high")]
    rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
    datasets.Dataset.from_list(rows).to_json("a.jsonl")
    assert rows_in("a.jsonl") == rows_in(write_jsonl("clean.jsonl", rows))


def test_a_null_that_json_states_is_kept():
    call = {"function": {"name": "add", "arguments": {"a": None}}}
    assert '{"a": null}' in read({"messages": [user("Q"), reply("", tool_calls=[call])]})


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("def f(x):\n", "    y = x\n    return y"),
        ("def f(x):\n", "\treturn x"),
        ("def f(x):", "\n  y = x\n  return y"),
        ("def f(x):\n    ", "return x"),
        ("import os\n", "print(os.sep)"),
    ],
)
def test_code_is_joined_as_it_is(prompt, completion):
    assert read({"prompt": prompt, "completion": completion}, BYTES) == f"{prompt}[{completion}<|endoftext|>]"


def test_prose_follows_a_line_break_as_it_always_did():
    assert read({"prompt": "Q:\n", "response": "Two:\n - a\n"}, BYTES) == "Q:\n[ Two:\n - a\n<|endoftext|>]"


def test_metadata_is_not_taken_for_the_row():
    row = {"task": "Q", "solution": "A", "meta": {"input": "no"}}
    assert read(row, prompt_field="task", response_field="solution") == PLAIN


@pytest.mark.parametrize(
    ("labels", "answers"), [(["2", "7"], [0, 1]), (["2", "0"], [2, 0]), ([2, 1], [2, 1]), (["2", "1"], None)]
)
def test_labels_that_are_numbers_are_read_one_way_for_the_whole_file(labels, answers):
    rows = [{"context": "c", "choices": choices} for choices in (["2", "5", "9"], ["1", "7", "8"])]
    records = [Record.of("q", "line", row | {"label": label}) for row, label in zip(rows, labels, strict=True)]
    if answers:
        assert [question.answer for question in read_questions(records)] == answers
    else:
        with pytest.raises(core.UserError, match="ambiguous"):
            read_questions(records)


def test_a_conversation_whose_question_is_null_is_dropped_and_counted():
    turns = [[{"from": "human", "value": asked}, {"from": "gpt", "value": "b"}] for asked in ("a", None)]
    write_jsonl("a.jsonl", [{"conversations": conversation} for conversation in turns])
    got = CachedSource(Source("a.jsonl"), BYTES, Reading(), Path("cache"))
    assert (len(got.parts[0].lengths), got.report.counts) == (1, {"dropped: a user's turn with no text": 1})
