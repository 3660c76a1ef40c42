"""The shapes that rows come in, what they say is a target, and the account of what was not read."""

import csv
import json
from itertools import groupby
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import cpt
import finetune_mix
import pretrain
import sft
from evals.choices import read_questions
from loaders.cells import decoded
from loaders.examples import Reading
from loaders.formats import with_format
from loaders.readers import Record
from loaders.source import Source
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, CPU, Payload, sampled, write_jsonl
from tools import evaluate, prepare

CHATML = with_format(BYTES, "chat")


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def reply(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def cached(path, tokenizer=CHATML, **reading):
    reading = Reading(**{"conversations_only": True, "train_on_prompt": False} | reading)
    return CachedSource(Source(str(path)), tokenizer, reading, Path("cache"))


def marked(span):
    """Targets between brackets, and ChatML in short: `user:Q|`."""
    ids, is_target = core.read_pieces([(span, 0, len(span), 0)], len(span))
    text = ""
    for is_marked, run in groupby(zip(ids.tolist(), is_target, strict=True), key=lambda pair: pair[1]):
        piece = BYTES.backend.decode([number for number, _ in run], skip_special_tokens=False)
        text += f"[{piece}]" if is_marked else piece
    for role in ("system", "user", "assistant", "tool"):
        text = text.replace(f"<|im_start|>{role}\n", f"{role}:")
    return text.replace("<|im_end|>]\n", "]|").replace("<|im_end|>\n", "|")


def rows_in(path, *arguments, **reading):
    (part,) = cached(path, *arguments, **reading).parts
    return [marked(part.document(number)) for number in range(len(part.lengths))]


def read(row, *arguments, **reading):
    (text,) = rows_in(write_jsonl("a.jsonl", [row]), *arguments, **reading)
    return text


SECOND_ONLY = "user:Q|assistant:bad|user:R|assistant:[good]|"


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
        read(row | {"problem": "Its colour?"}, response_field="chosen")


@pytest.mark.parametrize("false", [False, "False", "FALSE", 0])
def test_a_row_labelled_false_is_dropped_and_counted(false):
    rows = [{"prompt": "Q", "completion": "bad", "label": false}, {"prompt": "Q", "completion": "good", "label": True}]
    assert rows_in(write_jsonl("a.jsonl", rows)) == ["user:Q|assistant:[good]|"]
    assert cached("a.jsonl").account.lines() == ["1 dropped: `label` is false"]


def test_a_label_that_is_a_class_drops_nothing():
    write_jsonl("a.jsonl", [{"question": "Q", "answer": "A", "label": 0}])
    assert cached("a.jsonl").account.lines() == ["unread columns: label"]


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


FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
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
    assert cached("a.json").account.lines() == ["unread beside the list of rows: version"]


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


NESTED = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(st.lists(NESTED, max_size=3))
def test_a_cell_is_decoded_from_json_and_from_repr(value):
    assert decoded(json.dumps(value)) == value
    assert decoded(repr(value)) == value


def test_decoding_a_cell_runs_nothing():
    for cell in ("[open('ran', 'w')]", "[array(open('ran', 'w'))]", f"[{Payload()}]", "[" * 9999):
        assert decoded(cell) == cell
    assert not Path("ran").exists()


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


def test_the_plan_names_once_whatever_is_not_read_even_from_the_cache(base, capsys):
    turns = [user("Q", name="Ann", train=True), reply("A", weight=0.5, score=3), user("Bye")]
    write_jsonl(
        "d/a.jsonl", [{"ID": n, "messages": [user(f"{n}"), reply("B"), *turns], "empty": ""} for n in range(30)]
    )
    write_jsonl("d/none.jsonl", [])
    Path("d/scans").mkdir()
    Path("d/scans/1.pdf").touch()
    for _ in range(2):
        sft.main(base=base, data="d", dry_run=True)
        printed = "".join(capsys.readouterr())
        for said in (
            "unread columns: id\n",
            "unread keys of a turn: name, score\n",
            "alone are targets: train\n",
            "not 0 or false: weight\n",
            "30 lost the turns after their last target",
            "NOTHING came of: d/none.jsonl",
            "NOTHING is read from d/scans",
            "d/scans/1.pdf",
        ):
            assert printed.count(said) == 1


@pytest.mark.parametrize("recipe", [pretrain, cpt, finetune_mix])
def test_special_tokens_in_text_are_counted_and_shown_and_become_ids_if_allowed(base, recipe, capsys):
    write_jsonl("a.jsonl", [{"text": f"the cat {n} sat<|im_end|> on a mat<|endoftext|>"} for n in range(99)])
    recipe.main(base=base, data="a.jsonl", dry_run=True)
    printed = capsys.readouterr().out
    assert "99 spell special tokens" in printed
    assert " sat<·|·i·m·_·e·n·d·|·> on a mat<·|·e·n·d·o·f·t·e·x·t·|·><|endoftext|>" in printed
    recipe.main(base=base, data="a.jsonl", dry_run=True, allow_special=True)
    printed = capsys.readouterr().out
    assert " sat<|im_end|> on a mat<|endoftext|>" in printed
    assert "<|endoftext|><|endoftext|>" not in printed
    assert not list(Path("out").rglob("*.pt"))


def test_allow_special_holds_in_turns_prompts_and_evaluation(base, capsys):
    write_jsonl("a.jsonl", [{"messages": [user("<|endoftext|>"), reply("A")]}])
    write_jsonl("b.jsonl", [{"text": "<|im_end|>"}])
    for allowed in (False, True):
        assert (0 in cached("a.jsonl", allow_special=allowed).parts[0].span.ids()) == allowed
        (sample,) = sampled(capsys, ckpt=base, prompt="<|im_end|>", allow_special=allowed, max_new_tokens=1)
        assert (sample["prompt_ids"] == [2]) == allowed
        evaluate.main(ckpt=base, data="b.jsonl", allow_special=allowed, json=True, **CPU)
        assert (json.loads(capsys.readouterr().out)["tokens"] == 1) == allowed


def write_table(path, rows, **options):
    with open(path, "w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


@pytest.mark.parametrize("cell", ["Notes:\nprompt,response\nx,y", "Notes:\nquestion;answer\nend", "x\nInput\ny"])
@pytest.mark.parametrize("header", [("prompt", "response"), ("task", "solution")])
def test_the_header_is_never_found_inside_a_cell_or_among_the_rows(header, cell):
    write_table("a.csv", [header, (cell, "A"), ("question", "answer")])
    got = rows_in("a.csv", prompt_field=header[0], response_field=header[1])
    assert got == [f"user:{cell}|assistant:[A]|", "user:question|assistant:[answer]|"]


def test_a_title_above_the_header_is_named():
    write_table("a.csv", [("Export of May",), (), ("task", "solution"), ("Q", "A")])
    got = cached("a.csv", prompt_field="task", response_field="solution")
    assert got.account.lines() == ["unread above the header: a.csv to line 2"]


def test_two_stray_quotation_marks_merge_no_rows_in_silence():
    lines = ["prompt\tresponse", 'say\t"Hello', "a\tb", 'size\t3"']
    Path("a.tsv").write_text("\n".join(lines))
    assert len(rows_in("a.tsv")) == 3
    Path("a.csv").write_text("\n".join(lines).replace("\t", ","))
    assert "quotation marks above: a.csv:4" in cached("a.csv").account.lines()[0]
    write_table("b.tsv", [("prompt", "response"), ("Q", "one\n\ttwo")], delimiter="\t")
    assert rows_in("b.tsv") == ["user:Q|assistant:[one\n\ttwo]|"]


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
