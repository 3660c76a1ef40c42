"""Trains pretraining's tokenizer on a sample of its text, in which each source has its share of the mix."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from loaders.encode.bpe import SPLIT_RULE, train_bpe
from loaders.encode.examples import Reading
from loaders.read.cache import build_once
from loaders.read.samples import Sample
from loaders.read.schema import TokenIds, text_of
from loaders.read.source import Source
from loaders.tokenizing import N_LAPS, sample_examples
from runtime.console import UserError, say
from runtime.tokenizer import Tokenizer

_SAMPLE_CHARS = 2**27


def trained_tokenizer(
    sources: Sequence[Source], reading: Reading, vocab_size: int, cache: Path, is_migrated: bool
) -> Tokenizer:
    """A run from an earlier release, which `is_migrated`, sampled a huge source from its start."""
    sources = [source for source in sources if source.weight != 0]
    sizes = [source.text_bytes(cache) for source in sources]
    key = ["".join(source.content_key(cache) + source.encoding for source in sources), SPLIT_RULE, str(vocab_size)]
    if len(sources) > 1:
        wanted = _chars_of_each([source.weight or size for source, size in zip(sources, sizes, strict=True)], sizes)
        samples = [_texts(s, reading, cache, n, not s.streaming) for s, n in zip(sources, wanted, strict=True)]
        key.append(repr(wanted))
    else:
        is_sampled = sources[0].is_huge(cache) and not (sources[0].streaming or is_migrated)
        samples = [_texts(sources[0], reading, cache, _SAMPLE_CHARS, is_sampled)]
        key += ["even"] * is_sampled

    def build(folder: Path) -> None:
        say(f"training a tokenizer of {vocab_size} ids")
        # The trainer reads on its own threads, where a download would block on our lock and ignore Ctrl-C.
        texts = [list(own) if source.is_on_hub else own for source, own in zip(sources, samples, strict=True)]
        (folder / "tokenizer.json").write_text(train_bpe(chain(*texts), vocab_size), encoding="utf-8")

    return Tokenizer.from_file(build_once(cache, key, build) / "tokenizer.json")


def _chars_of_each(weights: Sequence[float], sizes: Sequence[float]) -> list[int]:
    """At most an epoch of the mix. No text is repeated, as its rare words would then become tokens."""
    top_weight, top_size = max(zip(weights, sizes, strict=True))
    total = sum(weights) or 1
    n_chars = min(top_size * total / (top_weight or 1), _SAMPLE_CHARS)
    return [round(n_chars * weight / total) for weight in weights]


def _texts(source: Source, reading: Reading, cache: Path, n_chars: int, is_sampled: bool) -> Iterator[str]:
    """About so many characters, spread evenly over the source, unless only its start can be read."""
    n_bytes = source.text_bytes(cache)
    sample = Sample(0, n_chars / max(1, n_bytes), N_LAPS) if is_sampled else None
    stride = 1 if is_sampled or source.is_huge(cache) else 1 + int(n_bytes // n_chars)
    for example in islice(sample_examples(source, reading, cache, sample), 0, None, stride):
        if isinstance(example, TokenIds):
            raise UserError(f"{source.path} holds token ids: give the --tokenizer that they were made with.")
        text = text_of(example)
        yield text
        n_chars -= len(text)
        if n_chars < 0 and not is_sampled:
            return
