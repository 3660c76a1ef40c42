"""Cuts pretraining's corpus into rows, and mixes them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import core
from core import Settings, UserError
from loaders.corpus import Corpus, TextSource, TokenSource
from loaders.dealing import Mixed, weighted_mean
from loaders.packing import Chained
from loaders.preview import print_example
from loaders.read.source_flags import VAL_DATA, check_names
from loaders.variations import N_PIECES, BPEDropout, ShortRows, halves_of_tokens
from loaders.windows import Windows
from runtime.migrations import continued_data
from runtime.plan import TrainConfig
from runtime.resume import Resume
from runtime.trainable import count_parameters
from training.mix_record import MixRecord, continue_mix
from training.planning import planned_rows
from training.pretrain_data import is_mix
from training.tuning_data import warn_if_repeated
from training.validation import validate_mix

_VARIATIONS = ("bpe_dropout", "dropout", "short_rows", "sampled_softmax")
_SPARE_ROWS = 128  # Short rows borrow from their neighbours.


class Validation(NamedTuple):
    val_sets: dict[str, core.Rows]
    weights: dict[str, float]
    deciding: list[str]  # The sources that pick best.pt. It is empty unless the run is a mix.

    def weighted_mean(self, by_source: Mapping[str, float]) -> float:
        return weighted_mean(by_source, self.weights)

    def score(self, run: core.Run) -> dict[str, float]:
        if not self.deciding:
            return run.evaluate(*self.val_sets.values())
        if len(self.deciding) > 1:  # A mean by other weights is another score.
            run.validated_on(repr(list(self.weights.values())))
        return validate_mix(run, self)


class _SourceRows(Chained):
    """Those of the parts that have been read so far."""

    def __init__(self, source: TextSource | TokenSource, seq_len: int, **options: Any) -> None:
        self.source = source
        self.windows: list[Windows] = []
        self._options: dict[str, Any] = options | {"seq_len": seq_len, "origin": source.origin}
        super().__init__(self.windows)
        self.read(0)

    def read(self, n_rows: float) -> None:
        parts = self.source.read(n_rows * self._options["seq_len"])
        self.windows += [Windows.for_tokenizer(spans, **self._options) for spans in parts[len(self.windows) :]]

    @property
    def n_tokens(self) -> int:
        return sum(part.n_tokens for part in self.windows)

    def continue_stored_run(self, migration: dict[str, Any]) -> None:
        """It keeps its fingerprint and the length of its epoch, though this release may choose other rows."""
        first = self.windows[0]
        spans, is_read_otherwise = self.source.earlier()
        before = Windows.for_tokenizer(spans, **self._options)
        known_as = continued_data(migration, first.fingerprint, first.origin, before.fingerprint, is_read_otherwise)
        first.fingerprint, first.origin = known_as
        self._epoch_scale = max(1.0, len(before) / len(first))


def make_rows(
    settings: Settings, corpus: Corpus, model: core.LanguageModel, resume: Resume, kept: dict[str, Any]
) -> tuple[core.Rows, Validation]:
    """Reads as much as the budget needs, and prints what that is. It adds the mix to the `kept` defaults."""
    TrainConfig.from_settings(settings)  # A mistake in them shows before the wait.
    seq_len = settings.seq_len
    if settings.stride and settings.stride > seq_len:
        raise UserError(f"--stride={settings.stride} is above --seq_len={seq_len} and would skip tokens: lower it.")
    shape = {"tokenizer": corpus.tokenizer, "vocab_size": model.vocab_size, "seq_len": seq_len}
    order = {"seed": settings.seed, "stride": settings.stride, "recut": kept["recuts"]}
    sources = [_SourceRows(source, **shape, **order) for source in corpus.trained]
    val_sets = {source.spec.name: Windows.for_tokenizer(source.val, **shape) for source in corpus.sources}
    if kept["migration"] and len(sources) == 1:
        sources[0].continue_stored_run(kept["migration"])
    record = MixRecord.of(corpus, sources, val_sets)
    record, known_as = continue_mix(record, corpus, settings, resume)
    kept["mix"] = record._asdict()
    rows = Mixed(sources, corpus.shares, record.shifts, corpus.heaviest)
    rows.fingerprint, rows.origin = known_as

    n_rows = _read_for_budget(settings, corpus, sources, rows, count_parameters(model))
    for source in corpus.sources:
        source.say_what_was_read()
    _check_sides(sources, val_sets, seq_len)
    if is_mix(settings):
        _print_mix(corpus, sources, val_sets, rows.counts(n_rows), settings)
    else:
        (val,) = val_sets.values()
        core.say(f"data      {settings.data}: {sources[0].n_tokens:,} training and {val.n_tokens:,} validation tokens")
    at_most = "at most " if settings.time_limit_min else ""
    core.say(f"rows      {at_most}{n_rows:,} of {seq_len} tokens, from {sum(map(len, sources)):,} that were read")
    if corpus.tokenizer:
        heaviest = corpus.trained[corpus.heaviest]
        print_example(heaviest.spec.path, heaviest.read(0)[0][0].cut(0, seq_len), corpus.tokenizer)
    first = sources[0].windows[0]
    is_one_part = len(sources[0].windows) == 1 and first.fingerprint == rows.fingerprint and record.shifts == [0]
    return first if is_one_part else rows, _validation(settings, corpus, dict(val_sets))


def _read_for_budget(
    settings: Settings, corpus: Corpus, sources: list[_SourceRows], rows: Mixed, n_parameters: int
) -> int:
    """The heaviest source comes first, as it tells how long an epoch is. Returns the most rows that the run takes."""
    n_spare = _SPARE_ROWS if len(sources) > 1 else 0
    wanted = planned_rows(settings, None, n_parameters) / min(1, settings.epochs or 1)
    if wanted < math.inf:
        wanted = rows.counts(math.ceil(wanted) + n_spare)[corpus.heaviest]
    sources[corpus.heaviest].read(wanted)
    n_rows = math.ceil(planned_rows(settings, max(1, len(rows)), n_parameters))
    for own, count in zip(sources, rows.counts(n_rows + n_spare), strict=True):
        if own is not sources[corpus.heaviest]:
            own.read(count)
    return n_rows


def _check_sides(sources: list[_SourceRows], val_sets: Mapping[str, Windows], seq_len: int) -> None:
    for own in sources:
        if own.n_tokens <= seq_len:
            cause = f"{own.source.spec.path} has {own.n_tokens} training tokens, less than one row of {seq_len}"
            raise UserError(f"{cause}: give more data, or lower --seq_len.")
    training = {own.source.spec.name: own.windows[0] for own in sources}
    for side, by_name in (("training", training), ("validation", val_sets)):
        if name := next((name for name, rows in by_name.items() if not rows.has_targets), None):
            raise UserError(
                f"the {side} data has no targets in {name}: it is empty, all padding, or its mask is all 0."
            )


def _print_mix(
    corpus: Corpus, sources: list[_SourceRows], val_sets: Mapping[str, Windows], counts: list[int], settings: Settings
) -> None:
    width = max(map(len, ["source", *val_sets]))
    core.say(f"{'source':<{width}}          tokens     held out   share  epochs")
    epochs = [count / len(own) for count, own in zip(counts, sources, strict=True)]
    for own, share, n_epochs in zip(sources, corpus.shares, epochs, strict=True):
        name = own.source.spec.name
        tokens = f"{own.n_tokens:>14,}{' ' if own.source.is_complete else '+'}"
        core.say(f"{name:<{width}} {tokens} {val_sets[name].n_tokens:>12,} {float(share):>7.1%} {n_epochs:>7.2f}")
        foreseen = 0 if settings.cooldown_steps else 2 * epochs[corpus.heaviest]  # The rule suits only the heaviest.
        if n_epochs > foreseen and not settings.time_limit_min:
            warn_if_repeated(name, n_epochs)
    for name in (source.spec.name for source in corpus.sources if source not in corpus.trained):
        core.say(f"{name:<{width}} {'':>15} {val_sets[name].n_tokens:>12,}  only evaluated")


def _validation(settings: Settings, corpus: Corpus, val_sets: dict[str, core.Rows]) -> Validation:
    weights = dict.fromkeys(val_sets, 0.0)
    weights |= {source.spec.name: float(share) for source, share in zip(corpus.trained, corpus.shares, strict=True)}
    if not is_mix(settings):
        return Validation(val_sets, weights, [])
    deciding = [VAL_DATA] if settings.val_data and VAL_DATA in val_sets else list(val_sets)
    if settings.best_on and not settings.best_on.startswith("eval/"):
        deciding = [settings.best_on]
        check_names(deciding, [source.spec for source in corpus.sources], "--best_on")
    return Validation(val_sets, weights, deciding)


def vary_rows(settings: Settings, rows: core.Rows, tokenizer: core.Tokenizer | None) -> tuple[core.Rows, core.Rows]:
    """The rows for most of the run, and those for its end, which teach the tokens that the tokenizer really gives."""
    stages = [rows, rows]
    if settings.bpe_dropout:
        halves = halves_of_tokens(tokenizer)
        if halves is None:
            raise UserError("--bpe_dropout needs a BPE tokenizer: give the data's as --tokenizer, or use --dropout.")
        stages[0] = BPEDropout(rows, halves, settings.bpe_dropout, settings.seed)
    if settings.short_rows:
        if settings.base or settings.model or settings.teacher or settings.seq_len % N_PIECES:
            needs = f"a new model of ours, no --teacher and a --seq_len that {N_PIECES} divides"
            raise UserError(f"--short_rows needs {needs}: give --short_rows=false.")
        stages = [ShortRows(stage, settings.seq_len) for stage in stages]
    if shown := [f"{name} {getattr(settings, name)}" for name in _VARIATIONS if getattr(settings, name)]:
        core.say(f"with      {', '.join(shown).lower()}")
    return stages[0], stages[1]
