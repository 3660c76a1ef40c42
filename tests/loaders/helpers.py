"""Test data and helpers for the subjects in this folder."""

import random
from itertools import groupby
from pathlib import Path

import numpy as np

import core
import cpt
from loaders.encode.bpe import train_bpe
from loaders.encode.examples import Reading
from loaders.encode.formats import with_format
from loaders.read.source import Source
from loaders.read.spans import read_pieces
from loaders.tokenizing import CachedSource, sample_examples
from runtime.resume import Resume
from tests.helpers import BYTES, SCRIPTS, TINY, prepared, prose
from training.eval_tasks import EvalTasks
from training.pretrain_data import text_corpus
from training.tuning_data import data_defaults, read_mix

TEXTS = ['def f():\n    return "a, b"', "007", "NA", SCRIPTS.replace("\r", "")]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]

CHINESE = "".join(random.Random(0).choices("天地人山水火木金土日月", k=6000))
OURS = core.Tokenizer(train_bpe([prose(80), SCRIPTS * 9, CHINESE[:900], "a  b   c\n\n d 12 's" * 9], 450), eos_id=0)

CHATML = with_format(BYTES, "chat")

FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "unit": "é"}}}
TOOL_CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "A", "reasoning_content": "T", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "R1"},
    {"role": "tool", "content": "R2"},
]
NARROW_TEMPLATE = (  # It has a place only for what the user and the assistant say.
    "{% for m in messages if m.role in ('user', 'assistant') %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
# It thinks unless told otherwise, and keeps only the last turn's thought. A `persona` becomes its system prompt.
THINKING_TEMPLATE = (
    "{% if persona is defined %}<|im_start|>system:{{ persona }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% set parts = m.content.split('</think>\\n') %}"
    "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}{{ parts[-1] }}"
    "{% else %}{{ (parts[0] if parts[1:] else '<think>') + '</think>\\n' + parts[-1] }}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:"
    "{% if enable_thinking is defined and enable_thinking is false %}{{ '<think></think>\\n' }}{% endif %}{% endif %}"
)

TOKENIZER = core.Tokenizer(train_bpe([prose(50), SCRIPTS * 50], 420), eos_id=0)


def turns(*contents, system=None):
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def sharegpt(*pairs):
    return {"conversations": [{"from": who, "value": text} for who, text in pairs]}


def pairs(count):
    return [{"prompt": f"the {n} cat?", "response": f"a dog {n} " + "ran " * (n % 5)} for n in range(count)]


def examples(source, **reading):
    return list(sample_examples(source, Reading(**reading), Path("cache")))


def packed_mix(settings, sources, tokenizer, reading, resume=None):
    mix = read_mix(
        settings,
        sources,
        tokenizer,
        reading,
        data_defaults(settings, tokenizer, resume or Resume()),
        EvalTasks(settings),
    )
    mix.pack(settings.seq_len)
    return mix


def mix_of(*chosen, resume=None, **flags):
    settings = core.read_settings(cpt.__name__, {"seq_len": 32, "mix_by": "tokens", "cache_dir": "cache"} | flags)
    return packed_mix(settings, chosen, BYTES, Reading(), resume)


def pieces_of(row):
    """Each document in a row, as its inputs and targets; padding is left out."""
    cuts = np.flatnonzero(row.positions == 0)[1:]
    pairs = zip(np.split(row.inputs, cuts), np.split(row.targets, cuts), strict=True)
    return [(inputs.tolist(), targets.tolist()) for inputs, targets in pairs if inputs[0]]


def texts_in(rows, numbers):
    return [BYTES.decode(inputs) for number in numbers for inputs, _ in pieces_of(rows[number])]


def chats(count):
    return [
        {"messages": [user(f"{n}?"), reply(prose(1, n)), user("And?"), reply(f"task {9 * n // count}")]}
        for n in range(count)
    ]


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def reply(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def cached(path, tokenizer=CHATML, **reading):
    reading = Reading(**{"conversations_only": True, "train_on_prompt": False} | reading)
    return CachedSource(Source(str(path)), tokenizer, reading, Path("cache"))


def marked(span):
    """Targets between brackets, and ChatML in short: `user:Q|`."""
    ids, is_target = read_pieces([(span, 0, len(span), 0)], len(span))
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


def spans_of(data, tokenizer=TOKENIZER):
    settings = core.read_settings("pretrain", {"data": data})
    _, text = text_corpus(settings, tokenizer, Path("cache"))
    parts = text.read()
    text.say_what_was_read()
    return parts[0], text.val


def texts_of(spans, tokenizer):
    ids = np.concatenate([span.ids() for span in spans])
    return [tokenizer.decode(part.tolist()) for part in np.split(ids, np.flatnonzero(ids == 0) + 1)[:-1]]


def targets_of(rows, numbers=None):
    targets = np.concatenate([rows[number].targets for number in numbers or range(len(rows))])
    return targets[targets != core.IGNORE].tolist()


def rows_of(data):
    return prepared(data, **TINY | {"seq_len": 8, "global_tokens": 8, "vocab_size": 1000})[1:]
