"""How rows become preference pairs: the shapes that are read, and what is dropped."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import core
import dpo
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import PairReading
from loaders.encode.formats import with_format
from loaders.encode.preferences import encode_pair
from loaders.read.schema import Conversation
from loaders.read.source_flags import listed_sources, weighted
from loaders.read.turns import IN_PROMPT, NO_TARGET
from loaders.read.values import EmptyRow
from tests.helpers import BYTES, CPU, write_jsonl
from tests.loaders.helpers import packed_mix

CHAT = with_format(BYTES, "chat")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def mix_of(data, mix="", **flags):
    settings = core.read_settings("dpo", CPU | {"seq_len": 128} | flags)
    reading = PairReading(conversations_only=True, train_on_prompt=False, max_tokens=settings.seq_len)
    return packed_mix(settings, weighted(listed_sources(str(data)), mix), CHAT, reading)


def shown(ids, is_target):
    """Its prompt and its answer."""
    parts = (np.array(ids)[np.array(is_target) == marked].tolist() for marked in (False, True))
    return tuple(CHAT.backend.decode(part, skip_special_tokens=False) for part in parts)


def documents_in(row):
    starts = [*np.flatnonzero(row.positions == 1) - 1, len(row.inputs)]
    for start, stop in pairwise(starts):
        last = start + np.flatnonzero(row.targets[start:stop] != core.IGNORE)[-1]
        yield shown([*row.inputs[start : last + 1], row.targets[last]], [False, *(row.targets[start : last + 1] >= 0)])


def pairs_in(rows):
    chosen, rejected = ([d for n in range(side, len(rows), 2) for d in documents_in(rows[n])] for side in (0, 1))
    return list(zip(chosen, rejected, strict=True))


SHAPES = {
    "text": lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b},
    "turns": lambda q, a, b: {"prompt": [user(q)], "chosen": [assistant(a)], "rejected": [assistant(b)]},
    "implied": lambda q, a, b: {"chosen": [user(q), assistant(a)], "rejected": [user(q), assistant(b)]},
    "given and repeated": lambda q, a, b: {"prompt": q} | SHAPES["implied"](q, a, b),
    "UltraFeedback": lambda q, a, b: {"messages": [user(q), assistant(a)]} | SHAPES["given and repeated"](q, a, b),
    "ShareGPT": lambda q, a, b: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": b},
    },
    "Alpaca": lambda q, a, b: {"instruction": q, "input": "", "output": "other", "chosen": a, "rejected": b},
    "Orca": lambda q, a, b: {"system": "", "Question": q, "Chosen": a, "Rejected": b},
    "HH": lambda q, a, b: {
        "chosen": f"\n\nHuman: {q}\n\nAssistant: {a}",
        "rejected": f"\n\nHuman: {q}\n\nAssistant: {b}",
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pairs(shape):
    mix = mix_of(write_jsonl("p.jsonl", [SHAPES[shape](f"q{n}", f"yes {n}", f"no {n}") for n in range(5)]))
    prompt = "<|im_start|>user\nq{}<|im_end|>\n<|im_start|>assistant\n".format
    expected = [((prompt(n), f"yes {n}<|im_end|>"), (prompt(n), f"no {n}<|im_end|>")) for n in range(5)]
    assert sorted(pairs_in(mix) + pairs_in(mix.val_sets["p"])) == expected


def test_plain_texts_have_the_prompt_that_they_share():
    rows = [{"chosen": f"Sky {n} is blue.", "rejected": f"Sky {n} is bland."} for n in range(3)]
    mix = mix_of(write_jsonl("p.jsonl", rows))
    assert mix.sources[0].cached.report.lines()[0].startswith("3 have no prompt")
    for chosen, rejected in pairs_in(mix):
        assert chosen[0] == rejected[0] and " is<|im_end|>" in chosen[0]
        assert (chosen[1].strip(), rejected[1].strip()) == ("blue.<|im_end|>", "bland.<|im_end|>")


def test_only_what_follows_the_shared_turns_is_compared():
    history = [user("hi"), assistant("hello"), user("and?")]
    rows = [{"chosen": [*history, assistant(f"a{n}")], "rejected": [*history, assistant("b")]} for n in range(2)]
    rows.append({"prompt": "other", "chosen": "a", "rejected": "b"})
    mix = mix_of(write_jsonl("p.jsonl", rows))
    answers = {side[1] for pair in pairs_in(mix) + pairs_in(mix.val_sets["p"]) for side in pair}
    assert answers == {f"{text}<|im_end|>" for text in ("a0", "a1", "a", "b")}


def test_pairs_that_teach_nothing_are_counted_and_dropped(base, capsys):
    rows = [SHAPES["text"](f"q{n}", "a", "b") for n in range(9)] + [SHAPES["text"]("q", "same", "same")] * 2
    rows.append({"chosen": [user("one"), assistant("a")], "rejected": [user("two"), assistant("b")]})
    rows += [SHAPES["text"](None, "It is 4", "It is 5"), SHAPES["text"]("He is.", "He is.", "He are.")]
    dpo.main(base=base, data=write_jsonl("p.jsonl", rows), dry_run=True, **CPU)
    printed = capsys.readouterr().out
    assert "1 dropped: empty prompt" in printed and printed.count("dropped") == 3
    assert "2 dropped: the two answers are equal" in printed and "1 dropped: the two answer different" in printed
    assert "example   from p, chosen" in printed and "example   from p, rejected" in printed
    assert not Path("out/dpo/last.pt").exists()


def test_other_data_is_refused_with_its_recipe(base):
    with pytest.raises(core.UserError, match=r"line 1.*no columns 'chosen' and 'rejected'.*sft\.py"):
        dpo.main(base=base, data=write_jsonl("p.jsonl", [{"prompt": "a", "response": "b"}] * 3), **CPU)


def test_a_prompt_is_held_out_with_all_its_pairs():
    rows = [SHAPES["text"](f"q{n}", f"a{k}", "b") for n in range(20) for k in range(3)]
    mix = mix_of(write_jsonl("p.jsonl", rows), val_docs=4)
    trained, held = ({chosen[0] for chosen, _ in pairs_in(rows)} for rows in (mix, mix.val_sets["p"]))
    assert held and not held & trained


def test_a_mix_never_parts_the_sides_of_a_pair():
    for name, count in (("a", 40), ("b", 9)):
        write_jsonl(f"{name}.jsonl", [SHAPES["text"](f"{name}{n}", "y" * n + "es", "no") for n in range(count)])
    pairs = pairs_in(mix_of("a.jsonl,b.jsonl", "a=2,b=1"))
    assert all(chosen[0] == rejected[0] and rejected[1] == "no<|im_end|>" for chosen, rejected in pairs)
    assert {chosen[0].split()[1][0] for chosen, _ in pairs} == {"a", "b"}


@given(st.lists(st.integers(1, 150), min_size=4, max_size=4), st.integers(80, 200))
def test_a_pair_is_whole_or_dropped(lengths, limit):
    old, asked, better, worse = (letter * length for letter, length in zip("oqab", lengths, strict=True))
    history = [user(old), assistant("h") | {NO_TARGET: IN_PROMPT}, user(asked)]
    pair = Conversation([*history, assistant(better)], rejected=[*history, assistant(worse)])
    wholes = encode_pair(ChatFormat(CHAT), pair, None)
    if max(len(side.ids) for side in wholes) <= limit:
        assert encode_pair(ChatFormat(CHAT), pair, limit) == wholes
    else:
        with pytest.raises(EmptyRow, match="raise --seq_len"):
            encode_pair(ChatFormat(CHAT), pair, limit)


def test_the_sample_of_sharegpt_pairs_is_read():
    path = Path(__file__).parents[1] / "cases/sharegpt_dpo.json"
    rows = json.loads(path.read_text())
    write_jsonl("p.jsonl", [*rows, SHAPES["text"]("q", "a", "b")])
    mix = mix_of("p.jsonl", seq_len=1024)
    answers = {chosen[1] for chosen, _ in pairs_in(mix) + pairs_in(mix.val_sets["p"])}
    assert answers >= {row["chosen"]["value"] + "<|im_end|>" for row in rows}
