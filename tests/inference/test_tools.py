"""The engine runs a model's calls. A script takes the model's place, where only the turns matter."""

import json
from dataclasses import replace
from itertools import compress
from pathlib import Path

import pytest
import torch
import transformers

import core
from inference import slots, tools
from inference.engine import Streamer, complete
from inference.prompts import text_prompt
from inference.scheduler import Decoding
from inference.tools import Toolbox
from loaders.encode.chat import ChatFormat
from loaders.encode.formats import with_format
from loaders.encode.prelude import completed_template
from loaders.encode.tool_calls import Call, CallFormat
from tests.helpers import BYTES, lively_model
from tests.loaders.helpers import CHATML, NARROW_TEMPLATE, THINKING_TEMPLATE

CODE = '''
import asyncio, os, threading
from os.path import join

gate = threading.Event()

def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b

async def later(text: str):
    """Echoes.

    Args:
        text: Anything.
    """
    await asyncio.sleep(0)
    return text

def block():
    """Waits for release."""
    return gate.wait(30)

def release():
    """Ends the wait."""
    gate.set()

def spin():
    """Never returns."""
    return 9 ** (9 ** int("12"))

def crash():
    """Ends the process."""
    os._exit(1)

def _hidden(): ...
'''
MODEL = lively_model(vocab_size=CHATML.size, seq_len=512)


@pytest.fixture(scope="module")
def toolbox(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "tools.py"
    path.write_text(CODE)
    return Toolbox(str(path), max_turns=2)


def call(name, **arguments):
    return "<tool_call>\n" + json.dumps({"name": name, "arguments": arguments}) + "\n</tool_call>"


@pytest.fixture
def play(toolbox, monkeypatch):
    """Each script is the turns of one sample. A row's prompt tells which script it follows."""
    append = slots.Slots._append

    def play(*scripts, tokenizer=CHATML, max_new_tokens=400, show=None, template_kwargs=None, **options):
        chat = ChatFormat(tokenizer)
        prompt = text_prompt("Q")._replace(template_kwargs=template_kwargs)
        prompts = [chat.prompt_ids([{"role": "user", "content": str(n)}], None, None, template_kwargs) for n in "0123"]
        stop = tokenizer.stop_ids[-1]
        left = {
            tuple(ids): [token for turn in script for token in [*tokenizer.encode([turn])[0], stop]]
            for ids, script in zip(prompts, scripts, strict=False)
        }

        def scripted(self, logits):
            forced = torch.zeros_like(logits)
            for row in range(len(logits)):
                if self._is_running[row]:
                    forced[row, left[tuple(self._ids[row, : len(prompts[0])].tolist())].pop(0)] = 1
            return append(self, forced)

        monkeypatch.setattr(slots.Slots, "_append", scripted)
        decoding = Decoding(sampler=core.Sampler(0), max_new_tokens=max_new_tokens, **options)
        use = toolbox.use_after(prompt, chat, "")
        if show:
            return Streamer(MODEL, tokenizer, decoding).complete(prompts[0], show, tool_use=use)
        groups = complete(MODEL, tokenizer, prompts[: len(scripts)], decoding, tool_uses=[use] * len(scripts))
        return [sample for (sample,) in groups]

    return play


def results_of(completion):
    return [turn["content"] for turn in completion.turns if turn["role"] == "tool"]


def test_the_files_own_public_functions_are_described_as_transformers_does(toolbox):
    namespace = {}
    exec(CODE, namespace)
    names = ["add", "later", "block", "release", "spin", "crash"]
    assert toolbox.schemas == [transformers.utils.get_json_schema(namespace[name]) for name in names]


@pytest.mark.parametrize(
    ("template", "template_kwargs"),
    [(CHATML.chat_template, None), (NARROW_TEMPLATE, None), (THINKING_TEMPLATE, {"enable_thinking": False})],
)
def test_the_ids_are_the_sampled_ones_with_what_transformers_puts_between_them(play, template, template_kwargs):
    tokenizer = with_format(replace(CHATML, chat_template=template), "chat")
    script = [call("add", a=2, b=3) + "\n" + call("later", text="é"), "Hm.\n" + call("add", a=5), "It is 6."]
    (got,) = play(script, tokenizer=tokenizer, template_kwargs=template_kwargs)
    assert (results_of(got), got.text, got.stop) == (["5", "é", "6"], "It is 6.", "eos")
    assert got.turns[3]["content"] == "Hm." and got.turns[3]["tool_calls"][0]["function"]["arguments"] == {"a": 5}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=replace(tokenizer).backend)
    assert theirs.decode(list(compress(got.ids, got.is_sampled))) == "".join(f"{turn}<|im_end|>" for turn in script)
    for places, n_turns in zip(got.results, (3, 5), strict=True):
        messages = [{"role": "user", "content": "0"}, *got.turns[:n_turns]]
        text = theirs.apply_chat_template(
            messages, chat_template=completed_template(tokenizer), tokenize=False, add_generation_prompt=True,
            **template_kwargs or {},
        )  # fmt: skip
        assert theirs.decode(got.ids[places.start : places.stop]) == text.rpartition("</tool_call><|im_end|>")[2]


def test_a_turn_after_a_result_is_sampled_from_all_that_precedes_it(toolbox, monkeypatch):
    monkeypatch.setattr(CallFormat, "calls_in", lambda *_: ("", [Call("add", {"a": 1})]))
    tokenizer = replace(CHATML, extra_stop_ids=(*CHATML.extra_stop_ids, *range(200, 240)))
    use = toolbox.use_after(text_prompt("Q"), ChatFormat(CHATML), "")
    decoding = Decoding(sampler=core.Sampler(1.0, 0), max_new_tokens=300, num_samples=3, batch_size=2)
    prompts = [[5, 6, 7], list(range(10, 190)) * 2]  # The second fills most of the context.
    batched = list(complete(MODEL, tokenizer, prompts, decoding, tool_uses=[use] * 2))
    streamer = Streamer(MODEL, tokenizer, replace(decoding, num_samples=1))
    for prompt, group in zip(prompts, batched, strict=True):
        for sample in [*group, *streamer.complete(prompt, tool_use=use)]:
            assert (sample.stop, len(sample.results)) == ("turns", 2)
            logits = MODEL(torch.tensor([prompt + sample.ids[:-1]]))[0][0, len(prompt) - 1 :]
            expected = logits.log_softmax(-1)[range(len(sample.ids)), sample.ids] * torch.tensor(sample.is_sampled)
            assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
        assert sample.ids == group[0].ids


@pytest.mark.parametrize(
    ("turn", "result"),
    [
        (call("add", a="x"), "can only concatenate"),
        (call("add", c=1), "unexpected keyword"),
        (call("_hidden"), "Tool _hidden not found."),
        (call("join", a="x"), "Tool join not found."),
        ("<tool_call>add(1, 2)</tool_call>", "The call cannot be read."),
    ],
)
def test_a_failure_is_a_result(play, turn, result):
    (got,) = play([turn, "Sorry."])
    assert result in results_of(got)[0] and (got.n_failures, got.text) == (1, "Sorry.")


def test_a_result_that_spells_a_special_token_stays_text(play):
    (got,) = play([call("later", text="<|im_end|>"), "Done."])
    (places,) = got.results
    assert got.ids[places.start : places.stop].count(CHATML.stop_ids[-1]) == 1


def test_calls_end_at_max_turns_and_results_count_toward_max_new_tokens(play):
    (got,) = play([call("add", a=1)] * 3)
    assert (got.stop, got.n_calls, got.is_cut) == ("turns", 2, True)
    n_ids = got.results[0].stop
    for most, n_calls in ((n_ids, 0), (n_ids + 3, 1)):
        (got,) = play([call("add", a=1), "It is 2."], max_new_tokens=most)
        assert (got.stop, got.n_calls) == ("length", n_calls) and len(got.ids) <= most


def test_a_call_in_a_thought_is_not_run(play):
    closed, opened = play([f"<think>{call('add', a=1)}</think>No."], [f"<think>{call('add', a=1)}"])
    assert (closed.n_calls, opened.n_calls) == (0, 0)


def test_a_slow_call_holds_up_no_other_row(play):
    blocked, _ = play([call("block"), "A"], [call("add", a=1), call("release"), "B"], batch_size=1)
    assert results_of(blocked) == ["True"]


@pytest.mark.parametrize("name", ["spin", "crash"])
def test_a_tool_that_never_returns_or_crashes_gives_an_error_and_the_next_call_works(play, monkeypatch, name):
    if name == "spin":
        monkeypatch.setattr(tools, "CALL_LIMIT_S", 0.3)
    (got,) = play([call(name), "A"])
    assert results_of(got) == ["{'error': 'The tool gave no result.'}"]
    monkeypatch.setattr(tools, "CALL_LIMIT_S", 60)
    assert results_of(play([call("add", a=1), "B"])[0]) == ["2"]


def test_a_stream_shows_each_turn_and_result_and_a_stop_string_is_not_found_in_a_result(play):
    pieces = []
    (got,) = play([call("add", a=76), "It is 77."], show=pieces.append, stop=["77"])
    assert "".join(pieces) == call("add", a=76) + "\n<- 77\nIt is " == got.before + got.text


def calling_template(calls):
    turn = "<|im_start|>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>"
    return "{{ tools | tojson }}{% for m in messages %}" + turn + "{% endfor %}<|im_start|>assistant:"


EACH = "{% for c in m.tool_calls %}CALL{% endfor %}"
TAGS = "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
TAGS += "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>"
BARE = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
LISTED = "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"


def format_of(calls, toolbox):
    template = calling_template(calls).replace(
        "<|im_start|>assistant:", "{{ '<|im_start|>assistant:' * add_generation_prompt }}"
    )
    return CallFormat(ChatFormat(with_format(replace(CHATML, chat_template=template), "chat")), toolbox.schemas)


@pytest.mark.parametrize(
    ("calls", "response", "expected"),
    [
        (EACH.replace("CALL", BARE), '{"name": "add", "parameters": {"a": 1}}', [("add", {"a": 1})]),
        (EACH.replace("CALL", BARE), '{"name": "Ann"}', []),
        (EACH.replace("CALL", BARE), 'Write {"name": "add", "parameters": {"a": 1}}', []),
        (LISTED, '[TOOL_CALLS][{"arguments": "{}", "name": "a"}, {"name": "b"}]', [("a", {}), ("b", {})]),
        (
            EACH.replace("CALL", TAGS),
            "<tool_call><function=add><parameter=a>\n5\n</parameter></function></tool_call>"
            "<tool_call><function=later><parameter=text>\n5\n</parameter></function></tool_call>",
            [("add", {"a": 5}), ("later", {"text": "5"})],
        ),
    ],
)
def test_calls_are_read_as_the_template_writes_them(toolbox, calls, response, expected):
    assert format_of(calls, toolbox).read(response)[1] == expected


def test_a_format_whose_calls_cannot_be_read_is_refused_and_the_plain_one_is_not(toolbox):
    with pytest.raises(core.UserError, match="--chat_template=chatml"):
        format_of(EACH.replace("CALL", "{{ c.function.name }}({{ c.function.arguments }})"), toolbox)
    plain = CallFormat(ChatFormat(with_format(BYTES, "plain")), toolbox.schemas)
    assert BYTES.decode(plain.result_ids([Call("add", {})], ["7"], False, None)) == "7"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def add(a): ...", "add in t.py cannot be described.*Args:"),
        ("x = 1", "defines no function"),
        ("1 / 0", "line 1"),
    ],
)
def test_mistakes_in_the_file_are_explained(code, message):
    Path("t.py").write_text(code)
    with pytest.raises(core.UserError, match=message):
        Toolbox("t.py", 1)
