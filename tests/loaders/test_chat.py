"""Conversations become ids and targets."""

import json
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

import core
import sft
from interop.tokenizer_files import load_tokenizer
from loaders.encode import templates
from loaders.encode.bpe import train_bpe
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import Reading
from loaders.encode.formats import with_format
from loaders.encode.templates import CHATML
from loaders.read.schema import Cells, Conversation, recognise
from loaders.read.source import Source
from tests.helpers import ROOT, hf_folder, lively_model, prose, write_jsonl
from tests.loaders.helpers import packed_mix, pairs, sharegpt, turns

TEMPLATES = {
    "chatml": CHATML,
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|/head|>{{ '\\n\\n' }}"
        "{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>{{ '\\n\\n' }}{% endif %}"
    ),
    # The system prompt moves into the last user turn.
    "mistral": (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{% if m is sameas last and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\\n' }}"
        "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% elif m.role != 'system' %}{{ raise_exception('no such role') }}{% endif %}{% endfor %}"
    ),
    # Earlier turns lose their reasoning.
    "qwen3": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] }}"
        "<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    ),
}
STOPS = {"chatml": "<|im_end|>", "llama3": "<|eot|>", "mistral": "<|endoftext|>", "qwen3": "<|im_end|>"}
BACKEND = tokenizers.Tokenizer.from_str(train_bpe([prose(80), "assistant\n\n\n user system" * 9], 330))
BACKEND.add_special_tokens(["<|head|>", "<|/head|>", "<|eot|>", "[INST]", "[/INST]"])
BACKEND.add_special_tokens([tokenizers.AddedToken("<s>", normalized=True, special=True)])  # as GPT-2's is
TOKENIZER = core.Tokenizer(BACKEND.to_str(), bos_id=BACKEND.token_to_id("<s>"), eos_id=0, pad_id=0)
FORMATS = {
    name: ChatFormat(with_format(replace(TOKENIZER, chat_template=text), "chat")) for name, text in TEMPLATES.items()
}
PLAIN = ChatFormat(with_format(TOKENIZER, "plain"))


def spelled(ids, backend=BACKEND):
    return backend.decode(ids, skip_special_tokens=False)


def targets(encoded, backend=BACKEND):
    runs = groupby(zip(encoded.ids, encoded.is_target, strict=True), key=lambda pair: pair[1])
    return [spelled([number for number, _ in run], backend) for is_target, run in runs if is_target]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("system", [None, "Be a cat."])
def test_ids_equal_transformers_and_targets_are_responses_and_stop_tokens(name, system):
    messages = turns(
        "the cat?", "<think>hm</think>the cat", "the cat", "a dog", "and?", "<think>so</think>mat", system=system
    )
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=BACKEND, bos_token="<s>", eos_token="<|endoftext|>", chat_template=TEMPLATES[name]
    )
    rows = FORMATS[name].encode(Conversation(messages))
    assert rows[-1].ids == theirs.apply_chat_template(messages, return_dict=False)
    prompts = [
        theirs.apply_chat_template(messages[:n], add_generation_prompt=True, return_dict=False) for n in (-5, -3, -1)
    ]
    assert FORMATS[name].prompt_ids(messages[:-1]) == prompts[-1]
    starts = [(row.ids, n) for row in rows for n in range(1, len(row.ids)) if row.is_target[n] > row.is_target[n - 1]]
    assert [ids[:n] for ids, n in starts] == prompts
    expected = [text + STOPS[name] for text in ("<think>hm</think>the cat", "a dog", "<think>so</think>mat")]
    assert [text for row in rows for text in targets(row)] == expected
    assert len(rows) == {"qwen3": 2, "mistral": 3 if system else 1}.get(name, 1)


PIECES = st.lists(
    st.sampled_from(
        ["the", " cat", "ca", "t", " ", "\n", "é😀", "<|im_end|>", "<|endoftext|>", "[INST]", "<s>", "<|eot|>"]
    ),
    min_size=1,
    max_size=5,
)
TEXTS = PIECES.map("".join).filter(str.strip)


@pytest.mark.parametrize("name", [*TEMPLATES, "plain"])
@given(TEXTS, TEXTS)
def test_the_sampling_prompt_is_a_prefix_of_the_row_and_text_adds_no_control_id(name, prompt, response):
    chat = FORMATS.get(name, PLAIN)
    (got,), (harmless,) = chat.encode(Conversation(turns(prompt, response))), chat.encode(Conversation(turns("a", "b")))
    assert got.ids[: got.is_target.index(True)] == chat.prompt_ids(turns(prompt))
    controls = [[number for number in row.ids if number in TOKENIZER.special_tokens] for row in (got, harmless)]
    assert controls[0] == controls[1]
    if name in ("plain", "llama3") and ("\n" in prompt + response or response.startswith("    ")):
        assert targets(got)[0].removesuffix(STOPS.get(name, "<|endoftext|>")).strip() == response.strip()
        return  # it may be code, whose indentation is kept
    shown = {"plain": " " + response.lstrip(), "llama3": response.strip()}.get(name, response)
    assert targets(got) == [shown + STOPS.get(name, "<|endoftext|>")]


def test_plain_has_one_bos_and_one_space_also_under_sentencepiece():
    assert spelled(PLAIN.encode(Conversation(turns("a", "  b")))[0].ids) == "<s>a b<|endoftext|>"
    pieces = load_tokenizer(str(ROOT / "tests/checkpoints/model_args/tokenizer.model"))
    (got,) = ChatFormat(with_format(pieces, "plain")).encode(Conversation(turns("the", "for")))
    assert got.ids == [1, *pieces.encode(["the for"])[0], 2]


def test_a_template_with_no_stop_token_gets_eos_at_the_end():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    (got,) = ChatFormat(replace(TOKENIZER, chat_template=template)).encode(Conversation(turns("a", "cat", "c", "dog")))
    assert targets(got) == ["cat;", "dog;<|endoftext|>"]


CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("row", "seen", "learned"),
    [
        ({"prompt": "Q", "completion": "A"}, "user\nQ", ["A"]),
        ({"question": "Q", "answer": 42}, "user\nQ", ["42"]),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "no"}, "user\nQ\n\nI<", ["A"]),
        ({"instruction": "Q", "input": None, "output": "A", "system": "S"}, "S<|im_end|>\n<|im_start|>user\nQ<", ["A"]),
        ({"context": "C", "question": "Q", "answer": "A"}, "user\nQ\n\nC<", ["A"]),
        ({"prompt": turns("Q"), "completion": turns("", "A")[1:]}, "user\nQ", ["A"]),
        ({"messages": turns([{"type": "text", "text": "Q"}], "A", "unanswered")}, "user\nQ", ["A"]),
        ({"messages": json.dumps(turns("", "A", "Q", "B")[1:])}, "user\nQ", ["A", "B"]),
        (
            sharegpt(
                ("human", "Q"),
                ("function_call", '{"name": "add", "arguments": {"a": 1}}'),
                ("observation", "R"),
                ("gpt", "A"),
            ),
            "tool\nR",
            [CALL, "A"],
        ),
        (
            {
                "tools": [{"name": "add"}],
                "messages": [
                    *turns("Q"),
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
                    },
                    {"role": "tool", "content": "R"},
                    {"role": "assistant", "content": "A", "tool_calls": None},
                ],
            },
            '<tools>\n[{"type": "function", "function": {"name": "add", "parameters": {}}}]',
            [CALL, "A"],
        ),
    ],
)
def test_each_shape_of_row(row, seen, learned):
    (got,) = FORMATS["chatml"].encode(recognise(Cells(row), prefer_text=False))
    assert seen in spelled(got.ids)
    assert targets(got) == [text + "<|im_end|>" for text in learned]


@pytest.mark.parametrize("name", ["llama3", "plain"])
def test_tools_reach_a_format_that_knows_none(name):
    row = sharegpt(("human", "Q"), ("function_call", '{"name": "add", "arguments": {"a": 1}}')) | {"tools": '["T"]'}
    (got,) = FORMATS.get(name, PLAIN).encode(recognise(Cells(row), prefer_text=False))
    assert '<tools>\n["T"]' in spelled(got.ids)
    assert CALL in targets(got)[0]


def test_a_packed_batch_has_the_loss_and_gradients_of_its_examples_one_by_one():
    write_jsonl("a.jsonl", pairs(12))
    write_jsonl("v.jsonl", [{"prompt": "a", "response": "b"}])
    settings = core.read_settings("sft", {"seq_len": 64, "val_data": "v.jsonl"})
    mix = packed_mix(settings, [Source("a.jsonl", "a")], PLAIN.tokenizer, Reading(train_on_prompt=False))
    assert len(mix) < 6
    model, alone = lively_model(vocab_size=TOKENIZER.size), 0
    for row in pairs(12):
        prompt, response = TOKENIZER.encode([row["prompt"], " " + row["response"]])
        logits = model(torch.tensor([[TOKENIZER.bos_id, *prompt, *response]]))[0][0, len(prompt) :]
        alone += F.cross_entropy(logits, torch.tensor([*response, 0]), reduction="sum")
    packed = model.loss(core.Batch.of([mix[number] for number in range(len(mix))]))
    torch.testing.assert_close(packed, alone)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, alone)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('roles must alternate') }}", "{{ messages.__class__.__mro__[0] }}", "{% if %}"]
)
def test_a_template_that_raises_or_reaches_out_of_its_sandbox_is_refused(template):
    hf_folder("hf", "llama")
    Path("hf/chat_template.jinja").write_text(template)
    with pytest.raises(core.UserError, match=r"chat template (refuses it|is broken)"):
        sft.main(base="hf", data=write_jsonl("a.jsonl", pairs(5)))


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 8 * 99 }}",
        "{{ 9 ** (9 ** 8) }}",
        "{{ 'a' | center(99999999999) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = 'a' * 9999 %}{% set t %}{% for a in range(9999) %}{{ s }}{% endfor %}{% endset %}",
        "{% for a in range(9999) %}{{ 'a' * 9999 }}{% endfor %}",
    ],
)
def test_a_template_cannot_take_all_the_time_or_memory(template, monkeypatch):
    monkeypatch.setattr(templates, "_MAX_RENDERED_CHARS", 2**20)
    monkeypatch.setattr(templates, "_MAX_TEMPLATE_STEPS", 2**14)
    with pytest.raises(core.UserError, match=r"chat template .*(over|above) \d"):
        templates.compile_template(template)()
