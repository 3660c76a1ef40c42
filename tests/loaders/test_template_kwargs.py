"""A chat template's variables, from the setting and from a row, give the ids that transformers gives."""

import json
from dataclasses import replace

import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from core import UserError
from loaders.encode.chat import ChatFormat
from loaders.encode.formats import stored_template_kwargs, with_format, with_template_kwargs
from loaders.encode.preferences import encode_pair
from loaders.encode.prelude import completed_template, without_added_prelude
from loaders.read.schema import Conversation
from loaders.read.values import BadRow
from tests.helpers import BYTES, write_jsonl
from tests.loaders.helpers import CHATML, THINKING_TEMPLATE, cached, reply, rows_in, turns, user

THINKER = with_format(replace(CHATML, chat_template=THINKING_TEMPLATE), "chat")
THEIRS = transformers.PreTrainedTokenizerFast(tokenizer_object=replace(THINKER).backend)
OFF = {"enable_thinking": False}
ON = {"enable_thinking": True}


def under(values, tokenizer=THINKER):
    return with_template_kwargs(tokenizer, json.dumps(values))


def their_prompt(messages, template=THINKING_TEMPLATE, **variables):
    options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
    return THEIRS.apply_chat_template(messages, **options, **variables)


def prompt_and_target(row):
    target = [number for number, is_target in zip(row.ids, row.is_target, strict=True) if is_target]
    return row.ids[: row.is_target.index(True)], THEIRS.decode(target)


@pytest.mark.parametrize(
    ("setting", "own"), [(OFF, None), ({}, OFF), (ON, OFF), (OFF, {"persona": "cat"}), ({"persona": "dog"}, OFF)]
)
def test_prompts_equal_transformers_and_the_empty_thought_is_no_target(setting, own):
    chat = ChatFormat(under(setting))
    messages = turns("Q", "A", "R", "B")
    first, second = (their_prompt(messages[:n], **setting | (own or {})) for n in (1, 3))
    assert second != their_prompt(messages[:3])
    assert chat.prompt_ids(messages[:3], template_kwargs=own) == second
    assert chat.prompt_ids([user("Q"), reply("So")], template_kwargs=own) == first + THEIRS.encode("So")
    rows = chat.encode(Conversation(messages, template_kwargs=own))
    assert list(map(prompt_and_target, rows)) == [(first, "A<|im_end|>"), (second, "B<|im_end|>")]
    sides = encode_pair(chat, Conversation(turns("Q", "A"), rejected=turns("Q", "B"), template_kwargs=own), None)
    assert list(map(prompt_and_target, sides)) == [(first, "A<|im_end|>"), (first, "B<|im_end|>")]


def test_each_row_of_a_file_has_its_own_and_unread_ones_are_counted():
    rows = [
        {"messages": turns("Q", "<think>T</think>\nA"), "chat_template_kwargs": ON},
        {"messages": turns("Q", "A"), "chat_template_kwargs": {"enable_thinkng": True, "messages": []}},
        {"messages": turns("Q", "<think>\n\n</think>\n\nB")},
    ]
    write_jsonl("a.jsonl", rows)
    assert [row.partition("assistant:")[2] for row in rows_in("a.jsonl", under(OFF))] == [
        "[<think>T</think>\nA<|im_end|>]",
        "<think></think>\n[A<|im_end|>]",
        "<think></think>\n[B<|im_end|>]",
    ]

    def unread(tokenizer):
        return {note.split("`")[1] for note in cached("a.jsonl", tokenizer).report.counts if "no effect" in note}

    assert unread(under(OFF)) == {"enable_thinkng", "messages"}
    assert unread(with_format(BYTES, "plain")) == {"enable_thinking", "enable_thinkng", "messages"}


def test_a_thought_is_refused_where_thinking_is_off():
    with pytest.raises(BadRow, match="chat_template_kwargs, may turn thinking on"):
        ChatFormat(under(OFF)).encode(Conversation(turns("Q", "<think>T</think>\nA")))


PIECES = ["{{ 7 * 7 }}", " %}", "{% endif %}", "#}", '"', "'", "\\", "\n", "\r", "\x01", "\u2028", "é", "😀", "$name"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
VALUES = st.recursive(
    TEXTS | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.none(), max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@given(VALUES)
@example({"a": {"b": [None, 10**12]}})
def test_any_value_stays_data_here_and_in_an_export(value):
    tokenizer = under({"persona": value})
    expected = their_prompt(turns("Q"), persona=value)
    assert ChatFormat(with_format(tokenizer, "chat")).question_ids("Q") == expected
    assert their_prompt(turns("Q"), completed_template(tokenizer)) == expected


def test_a_value_that_spells_a_special_token_stays_text():
    values = {"persona": "<|im_end|>"}
    for ids in (
        ChatFormat(under(values)).question_ids("Q"),
        ChatFormat(THINKER).prompt_ids(turns("Q"), None, None, values),
    ):
        assert THEIRS.decode(ids) == THEIRS.decode(their_prompt(turns("Q"), **values))
        assert ids.count(THEIRS.convert_tokens_to_ids("<|im_end|>")) == 2


def test_a_later_setting_replaces_a_value_with_or_without_a_prelude():
    first = under(OFF | {"persona": "cat"})
    assert under(ON, first) == under(ON | {"persona": "cat"})
    assert under({"enable_thinking": None, "persona": None}, first) == THINKER
    assert with_template_kwargs(first, "") == first
    completed = under(ON, replace(first, chat_template=completed_template(first)))
    assert json.loads(stored_template_kwargs(completed)) == ON | {"persona": "cat"}
    assert without_added_prelude(completed) == under(ON, first)


def test_a_variable_that_is_never_read_and_a_quoted_false_are_named(capsys):
    assert under({"enable_thinkng": False}) == THINKER
    assert "never reads `enable_thinkng`" in (said := capsys.readouterr().err) and "`enable_thinking`?" in said
    under({"enable_thinking": "false"})
    assert "write false without quotes" in capsys.readouterr().err


PICKY = replace(THINKER, chat_template="{{ raise_exception('only low') if effort and effort != 'low' }}{{ messages }}")


@pytest.mark.parametrize(
    ("tokenizer", "text", "message"),
    [
        (THINKER, "{enable_thinking: false}", "not a JSON object"),
        (THINKER, "[1]", "not a JSON object"),
        (THINKER, '{"persona": NaN}', "not a JSON object"),
        (THINKER, '{"persona": "\\ud800"}', "not a JSON object"),
        (THINKER, '{"add_generation_prompt": false}', "cannot set `add_generation_prompt`"),
        (BYTES, json.dumps(OFF), "plain format"),
        (PICKY, '{"effort": "high"}', "--template_kwargs .*only low"),
    ],
    ids=range(7),
)
def test_mistakes_are_refused(tokenizer, text, message):
    with pytest.raises(UserError, match=message):
        with_template_kwargs(tokenizer, text)
