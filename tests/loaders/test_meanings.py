"""Rows mean what they say: long examples, transcripts, continued turns, nulls and exported trees."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import core
import finetune_mix
from loaders.encode.chat import LAST_TURNS_CUT, TOO_LONG, ChatFormat
from loaders.encode.examples import PairReading, Reading
from loaders.prompts import read_prompts
from loaders.read.nulls import LOST_NULLS
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.tokenizing import CachedSource
from tests.helpers import BYTES, ROOT, write_jsonl
from tests.loaders.helpers import CHATML, cached, marked, reply, rows_in, sharegpt, turns, user

CASES = ROOT / "tests/cases"
THINKER = replace(CHATML, chat_template=CHATML.chat_template + "{{ '<think>\n' if add_generation_prompt }}")


def read(row, *arguments, **reading):
    return rows_in(write_jsonl("a.jsonl", [row]), *arguments, **reading)


def first_pair(path, tokenizer=CHATML):
    reading = PairReading(conversations_only=True, train_on_prompt=False)
    (part,) = CachedSource(Source(str(path)), tokenizer, reading, Path("cache")).parts
    return [marked(part.document(side)).removesuffix("<|im_end|>]") for side in (0, 1)]


@pytest.mark.parametrize("tokenizer", [CHATML, BYTES], ids=["chat", "plain"])
def test_a_long_example_keeps_its_instruction_and_stop_token_or_is_dropped(tokenizer):
    long = "x" * 99
    kept = turns("In French.", "Oui", system="S")
    dropped = [turns(long, "A"), turns("Q", long), turns("Q", "A", system=long), turns(long, "A", "And?", "B")]
    write_jsonl("a.jsonl", [{"messages": messages} for messages in ([*kept, *turns("Q", long, "R", "B")], *dropped)])
    assert rows_in("a.jsonl", tokenizer, max_tokens=80) == [
        "system:S|user:In French.|assistant:[Oui<|im_end|>]"
        if tokenizer is CHATML
        else "S\n\nIn French.[ Oui<|endoftext|>]"
    ]
    counts = cached("a.jsonl", tokenizer, max_tokens=80).report.counts
    assert counts == {LAST_TURNS_CUT: 1, f"dropped: {TOO_LONG}": 4}
    with pytest.raises(core.UserError, match=r"nothing in a\.jsonl .*5 dropped"):
        cached("a.jsonl", tokenizer, max_tokens=9)


def test_a_mix_splits_long_texts_and_ids_over_rows_but_no_example(base, capsys):
    write_jsonl("pairs.jsonl", [{"prompt": f"{n} " + "cat " * 99 * (n % 2), "response": "dog"} for n in range(20)])
    write_jsonl("ids.jsonl", [{"input_ids": [n + 1] * 99} for n in range(20)])
    finetune_mix.main(base=base, data="pairs.jsonl,ids.jsonl", seq_len=32, max_steps=10, dry_run=True)
    said = capsys.readouterr().out
    assert f"10 dropped: {TOO_LONG}" in said and said.count("seq_len)") == 1


def test_given_ids_keep_their_stop_token_or_are_dropped():
    stop = BYTES.eos_id
    rows = [[1, 2, stop], [1, 2, stop, 3, 4, 5, stop], [1, 2, 3, 4, 5, stop]]
    write_jsonl("a.jsonl", [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in rows])
    got = cached("a.jsonl", BYTES, max_tokens=5)
    assert got.parts[0].lengths.tolist() == [3, 3]
    assert got.report.counts == {LAST_TURNS_CUT: 1, f"dropped: {TOO_LONG}": 1}


def test_a_long_conversation_that_becomes_several_rows_keeps_those_that_fit():
    forgetful = CHATML.chat_template + "{{ messages | length if add_generation_prompt }}"
    write_jsonl("a.jsonl", [{"messages": turns("Q", "A", "R", "x" * 99)}])
    got = cached("a.jsonl", replace(CHATML, chat_template=forgetful), max_tokens=80)
    assert (len(got.parts[0].lengths), got.report.counts) == (1, {LAST_TURNS_CUT: 1})


def test_a_transcript_in_a_prompt_is_read_as_hh_rlhfs_own_files_are():
    path = CASES / "transcript_in_prompt.jsonl"
    row = json.loads(path.read_text().splitlines()[0])
    whole = {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
    assert first_pair(path) == first_pair(write_jsonl("hh.jsonl", [whole]))
    assert first_pair(path, BYTES)[0] == f"{row['prompt']}[{row['chosen']}<|endoftext|>]"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("User: Q\nAssistant: A\nUser: R\nAssistant:", "user:Q|assistant:A|user:R|assistant:[B]|"),
        ("### Human: Q### Assistant: ", "user:Q|assistant:[B]|"),
        ("SYSTEM: S USER: Q ASSISTANT:", "system:S|user:Q|assistant:[B]|"),
        ("A chat. USER: Q ASSISTANT:", "system:A chat.|user:Q|assistant:[B]|"),
        ("\n\nHuman: Q\n\nAssistant: A", "user:Q|assistant:A[ B]|"),
        ("User: Q\nAssistant: A\nRate it.", "user:User: Q\nAssistant: A\nRate it.|assistant:[ B]|"),
    ],
)
def test_other_transcripts_and_a_prompt_that_only_quotes_one(prompt, expected):
    assert read({"prompt": prompt, "response": " B"}) == [expected]


def test_a_response_continues_the_turn_that_its_prompt_began():
    path = CASES / "continued_turn.jsonl"
    assert first_pair(path) == [f"user:Colour 0?|assistant:The sky is[ {word}." for word in ("blue", "green")]
    row = {"prompt": turns("Q", "bl"), "completion": "ue"}
    assert (read(row), read(row, BYTES)) == (["user:Q|assistant:bl[ue]|"], ["Q bl[ue<|endoftext|>]"])


def first_prompt(path):
    return next(read_prompts(Source(str(path)), Reading(), Path("cache"), Report()))


@pytest.mark.parametrize(
    ("asked", "tokenizer", "expected"),
    [
        (turns("Q", "It is"), CHATML, "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nIt is"),
        (turns("Q", "<think>\nHm"), THINKER, "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\nHm"),
        (turns("Q", "It is"), BYTES, "Q It is"),
        ("\n\nHuman: Q\n\nAssistant: It is", CHATML, "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nIt is"),
    ],
)
def test_generation_continues_the_turn_that_its_prompt_began(asked, tokenizer, expected):
    prompt = first_prompt(write_jsonl("a.jsonl", [{"prompt": asked}]))
    ids = ChatFormat(tokenizer).prompt_ids(prompt.messages)
    assert (BYTES.backend.decode(ids, skip_special_tokens=False), prompt.answer) == (expected, "")


def test_a_tree_gives_a_prompt_and_its_answer():
    prompt = first_prompt(CASES / "chatgpt_export.json")
    assert (prompt.messages[-1]["content"][-13:], prompt.answer) == ("How many now?", "There are 15 pears.")


def test_a_null_is_kept_if_the_data_tells_that_it_was_meant_and_else_counted():
    assert cached(CASES / "meant_null.parquet").report.counts[LOST_NULLS] == 10

    def row(arguments, **parameters):
        call = {"function": {"name": "set", "arguments": arguments}}
        tools = [{"name": "set", "parameters": {"properties": {"due": {"type": "string"}}} | parameters}]
        return {"messages": [user("Q", tool_calls=None), reply("", tool_calls=[call])], "tools": json.dumps(tools)}

    rows = [row({"due": None}, required=["due"]), row({}), row({"due": "x", "other": 1})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    required, optional, _ = rows_in("a.parquet")
    assert '"arguments": {"due": null}' in required and '"arguments": {}' in optional
    assert LOST_NULLS not in cached("a.parquet").report.counts
    assert '"arguments": {"due": null}' in read(row('{"due": null}'))[0]


def test_chatgpts_export_is_read_along_the_branch_that_was_kept():
    rows = rows_in(CASES / "chatgpt_export.json")
    assert len(rows) == 30 and rows[0].endswith("How many now?|assistant:[There are 15 pears.]|")

    def node(parent, role, *parts):
        message = {"author": {"role": role}, "content": {"content_type": "text", "parts": parts}}
        return {"parent": parent, "message": message}

    nodes = {"s": node(None, "system", ""), "q": node("s", "user", "Q"), "old": node("q", "assistant", "no")}
    nodes |= {"a": node("q", "assistant", "A"), "i": node("a", "user", {"image": 1}), "z": node("i", "assistant", "Z")}
    assert read({"mapping": nodes, "current_node": "z"}) == ["user:Q|assistant:[A]|"]


def test_openassistants_prompter_is_a_user_and_its_best_reply_is_followed():
    replies = [{"role": "assistant", "text": text, "rank": rank} for text, rank in (("no", 1), ("A", 0))]
    tree = {"prompt": {"role": "prompter", "text": "Q", "replies": replies}}
    claude = {"chat_messages": [{"sender": "human", "text": "Q"}, {"sender": "assistant", "text": "A"}]}
    for row in (sharegpt(("prompter", "Q"), ("assistant", "A")), tree, claude):
        assert read(row) == ["user:Q|assistant:[A]|"]
