"""Any input gives a result or a message: no traceback, no hang. `make soak` tries many more."""

import copy
import json
import os
import shutil
import sys
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from evals.probes import read_probes
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import Reading
from loaders.encode.formats import with_format
from loaders.encode.templates import CHATML, compile_template
from loaders.read.schema import Conversation
from loaders.read.source import Source
from loaders.read.source_flags import described_sources, weighted
from loaders.read.values import BadRow
from loaders.token_files import open_tokens
from loaders.tokenizing import CachedSource
from loaders.windows import Windows
from runtime.console import explain_failures
from runtime.flags import parse_flags
from tests.helpers import BYTES, ROOT, hf_folder, load, open_model, some_ids

CHAT = with_format(BYTES, "chat")
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
ROWS = [
    {"text": "the cat"},
    {"instruction": "a", "input": "b", "output": "c", "system": "d"},
    {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b"}]},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {
        "tools": [{"name": "f"}],
        "messages": [
            {"role": "user", "content": [{"text": "a"}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": {"y": 2}},
            {"role": "assistant", "content": "b"},
        ],
    },
]
SCALARS = st.sampled_from(
    [None, True, 0, -1, 1, 3, 10**10, 10**400, 0.5, float("nan"), float("inf"), "", " ", "a", "\ud800", "\0", "[", "{}"]
) | st.sampled_from(["role", "assistant", "content", "text", "name", "<|im_end|>", "\ufdd0", "\ufdd1", "\ufdd2"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(SCALARS.map(str), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture
def tried(record_property):
    """Counts the inputs, and lets a refusal pass if it is of the kind that a user is shown without a traceback."""
    inputs = []
    yield lambda *kinds: inputs.append(1) or suppress(core.UserError, *kinds)
    record_property("fuzzed inputs", len(inputs))


@st.composite
def garbled(draw, *originals, pieces=(b"\0", b"\xff", b'"', b"\n", b",", b";", b"{", b"[", b"9" * 12, b"\xff\xfe")):
    """One of the originals, with a few stretches of it replaced."""
    content = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        length = draw(st.sampled_from([0, 1, 1, 4, len(content)]))
        content[start : start + length] = draw(st.sampled_from(pieces) | st.binary(max_size=4))
    return bytes(content)


@st.composite
def altered(draw, *originals):
    """One of the originals, with a few values anywhere in it replaced or removed."""

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    whole = copy.deepcopy(originals[draw(st.integers(0, len(originals) - 1))])
    for _ in range(draw(st.integers(1, 2))):
        if found := list(places(whole)):
            owner, key = found[draw(st.integers(0, len(found) - 1))]
            owner[key] = draw(VALUES)
            if draw(st.integers(0, 5)) == 5:
                del owner[key]
    return whole


def tokenize(path, tokenizer=CHAT, **reading):
    shutil.rmtree("cache", ignore_errors=True)
    (part,) = CachedSource(Source(path), tokenizer, Reading(**reading), Path("cache")).parts
    assert len(part.span.ids()) == len(part.span) > 0


@given(data=st.data())
def test_flags(tried, data):
    names = st.sampled_from(sorted(vars(core.read_settings("pretrain", {}))))
    values = SCALARS.map(str) | st.text() | st.from_regex(r"-?(\d|s?nan|inf)[\d_.]*(e-?\d+)?", fullmatch=True)
    words = data.draw(st.lists(st.builds("--{}={}".format, names, values) | names.map("--{}".format) | values))
    with tried(SystemExit):
        assert core.read_settings("pretrain", parse_flags(words)[1]).seed >= 0


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, ROWS[3:])).encode()),
        ("a.json", json.dumps(ROWS[:2], indent=1).encode()),
        ("a.csv", b'prompt,response\r\n"a, b",c\r\nd,"e\nf"\r\n'),
        ("a.tsv", "text\tid\nabc\t1\n".encode("utf-16")),
        ("a.txt", "caf\xe9\n\nau lait".encode()),
        ("a.txt.gz", bytes.fromhex("1f8b08000000000002034b4c4a0600c241243503000000")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@given(data=st.data())
def test_the_bytes_of_a_data_file(tried, name, clean, data):
    Path(name).write_bytes(data.draw(garbled(clean)))
    with tried():
        tokenize(name)


@given(row=altered(*ROWS), tokenizer=st.sampled_from([CHAT, BYTES]), limit=st.sampled_from([None, 1, 2, 8, 40]))
def test_the_shape_of_a_row(tried, row, tokenizer, limit):
    Path("a.jsonl").write_text(json.dumps(row))
    with tried():
        tokenize("a.jsonl", tokenizer, train_on_prompt=False, max_tokens=limit)


TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cn"]), min_size=1).filter(str.strip) | st.just("<|im_end|>")


@given(st.lists(st.tuples(st.sampled_from(["system", "user", "tool", "assistant"]), TEXTS), max_size=6), TEXTS)
def test_the_targets_of_any_conversation_are_its_responses_and_their_stop_tokens(turns, last):
    turns = [("user", "a"), *turns, ("assistant", last)]
    ((ids, is_target, _),) = ChatFormat(CHAT).encode(Conversation([{"role": r, "content": text} for r, text in turns]))
    responses = CHAT.encode([text for role, text in turns if role == "assistant"])
    assert list(compress(ids, is_target)) == [n for response in responses for n in [*response, *CHAT.extra_stop_ids]]


@given(st.sampled_from(["<u2", "<u4", "<i4"]), st.sampled_from(["a.bin", "a.npy"]), st.data())
def test_any_ids_come_back_from_a_token_file_or_it_is_refused(width, name, data):
    ids = np.array(data.draw(st.lists(st.integers(0, 2**16 - 1 if width == "<u2" else 2**18), min_size=1)), width)
    np.save(name, ids) if name == "a.npy" else ids.tofile(name)
    try:
        assert open_tokens(Path(name), np.dtype(width).name).ids().tolist() == ids.tolist()
    except core.UserError:  # every second id is 0, as the upper halves of wider ids would be
        assert (name, width, ids[1::2].any()) == ("a.bin", "<u2", False)


@given(content=garbled(b"year,sentence,phrase,weight\n2020,the cat sat,cat,1.5\n"))
def test_probes(tried, content):
    Path("p.csv").write_bytes(content)
    with tried():
        assert all(probe.phrase and abs(probe.year) < 2**63 for probe in read_probes("p.csv"))


@given(
    entries=altered([{"path": "a.jsonl", "name": "a", "weight": 1, "template": "{text}", "where": {"text": ["b"]}}]),
    mix=st.sampled_from(["", "", "a=1"]) | st.text("a=,.1e-", max_size=6),
)
def test_the_mix_file(tried, entries, mix, monkeypatch):
    monkeypatch.setattr(Source, "is_on_hub", False)
    Path("a.jsonl").write_text('{"text": "b"}')
    Path("mix.json").write_text(json.dumps(entries))
    with tried():
        for source in weighted(described_sources("mix.json"), mix):
            assert CachedSource(source, BYTES, Reading(), Path("cache")).parts


def npy_bytes():
    np.save("clean.npy", np.arange(20, dtype="<u2"))
    return Path("clean.npy").read_bytes()


@given(data=st.data(), name=st.sampled_from(["a.npy", "a.bin"]))
def test_token_files(tried, data, name):
    ids, header = np.arange(20, 40, dtype="<u2").tobytes(), np.array([20240520, 1, 20, *[0] * 253], "<i4").tobytes()
    Path(name).write_bytes(data.draw(garbled(npy_bytes()) if name == "a.npy" else garbled(ids, header + ids)))
    with tried():
        rows = Windows([open_tokens(Path(name), "auto")], 4, 64)
        assert all(0 <= rows[number].inputs.min() <= rows[number].inputs.max() < 64 for number in range(len(rows)))


@given(template=garbled(CHATML.encode(), pieces=[b"{{", b"%}", b"*99999", b"**99", b" messages ", b"|join", b"[0]"]))
def test_chat_templates(tried, template):
    with tried(BadRow):
        render = compile_template(template.decode(errors="replace"))
        assert isinstance(render(messages=[{"role": "user", "content": "a"}], add_generation_prompt=True), str)


@given(data=st.data())
def test_a_damaged_checkpoint_is_refused_or_has_every_bit(tried, data):
    stored = ROOT / "tests/checkpoints/format_1/best.pt"
    content = bytearray(stored.read_bytes())
    content[data.draw(st.integers(-1500, 200) | st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    Path("a.pt").unlink(missing_ok=True)  # it may still be mapped
    Path("a.pt").write_bytes(content)
    with tried():
        got = core.load_checkpoint("a.pt").model.state_dict()
        torch.testing.assert_close(dict(got), load(stored)["model"], atol=0, rtol=0)


TOKENIZER_CONFIG = {
    "bos_token": {"content": "<|im_start|>"},
    "eos_token": "<|endoftext|>",
    "added_tokens_decoder": {"1": {"content": "<|im_start|>", "special": True}},
    "chat_template": [{"name": "default", "template": CHATML}],
}


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors.index.json"])
def test_the_files_of_a_hugging_face_folder(tried, name, monkeypatch):
    hf_folder("hf", "llama", shard_size="50KB")
    Path("hf/tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    monkeypatch.setitem(sys.modules, "transformers", None)  # what we do not parse ourselves is not tried

    @given(content=altered(json.loads(Path("hf", name).read_text())))
    def check(content):
        Path("hf", name).write_text(json.dumps(content))
        with tried(), explain_failures():
            model, tokenizer, *_ = open_model("hf")
            assert model(some_ids(1, 2))[0].shape == (1, 2, 300)
            assert isinstance(ChatFormat(tokenizer).question_ids("a"), list)

    check()


def test_a_sentencepiece_model(tried):
    from interop.tokenizer_files import load_tokenizer

    clean = (ROOT / "tests/checkpoints/model_args/tokenizer.model").read_bytes()

    @given(place=st.integers(0, 400) | st.integers(-200, -1), value=st.integers(0, 255))
    def check(place, value):
        content = bytearray(clean)
        content[place] = value
        Path("a.model").write_bytes(content)
        with tried():
            assert load_tokenizer(os.path.abspath("a.model")).size > 0

    check()
