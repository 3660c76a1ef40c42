"""Pretraining's data: finds it, gives it a tokenizer, and cuts it into rows."""

import math
import re
import sysconfig
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import core
from core import Settings, UserError
from interop.tokenizer_files import with_tokenizer
from interop.tokenizer_search import tokenizer_for
from loaders.corpus import TextCorpus
from loaders.encode.examples import Reading
from loaders.encode.formats import with_template_kwargs
from loaders.packing import Chained
from loaders.preview import print_example
from loaders.read.source import Source
from loaders.read.source_flags import SourceFlags, with_flags
from loaders.read.spans import Span
from loaders.read.splits import list_files
from loaders.select.blocks import hold_out
from loaders.select.selector import OVERLAP_WARNING, SelectOptions
from loaders.select.token_overlap import without_held_tokens
from loaders.token_files import dataset_folder, find_token_files, is_token_file, open_tokens, split_token_files
from loaders.variations import N_PIECES, BPEDropout, ShortRows, halves_of_tokens
from loaders.windows import Windows
from runtime.distributed import read_on_rank_0
from runtime.env import KAGGLE_INPUT
from runtime.migrations import continued_data
from runtime.plan import FolderConfig, TrainConfig
from runtime.resume import Resume, holds_demo, named_saves
from runtime.settings import fill_in
from runtime.trainable import count_parameters
from training.eval_tasks import EvalTasks
from training.planning import cache_dir_of, planned_rows
from training.tuning_data import DataDefaults, data_defaults

DEMO_OUT = "out/demo"
_VARIATIONS = ("bpe_dropout", "dropout", "short_rows", "sampled_softmax")


class Corpus(NamedTuple):
    tokenizer: core.Tokenizer | None
    n_tokens: int  # to train on, with copies left out; of a huge source, a guess
    # Given the tokens that the budget needs, it returns the training spans of each part, and the validation spans.
    read: Callable[[float], tuple[list[list[Span]], list[Span]]]
    # The spans that an earlier release chose of the first part, and whether it may have read them otherwise
    earlier: Callable[[], tuple[list[Span], bool]]
    defaults: DataDefaults
    origin: str = ""

    def windows(self, spans: list[Span], model: core.LanguageModel, **options: Any) -> Windows:
        return Windows.for_tokenizer(spans, self.tokenizer, model.vocab_size, origin=self.origin, **options)


def choose_data(settings: Settings, is_out_given: bool) -> None:
    """Settles `data`. If none is given or found, the run is a demo."""
    if settings.demo and settings.data:
        raise UserError("--demo brings its own data: leave out one of --demo and --data.")
    if settings.demo and settings.out == "out" and not is_out_given:
        settings.out = DEMO_OUT
    if not settings.demo and not settings.data:
        settings.data = find_data()
        if not settings.data:
            settings.demo = True
            settings.out = read_on_rank_0(partial(folder_for_the_demo, settings))
            core.warn("NO DATA in data/, here or /kaggle/input. This is only a DEMO; give --data to train on yours.")
    if settings.demo:
        settings.data = demo_data()
        if settings.sample_prompts == [""]:
            settings.sample_prompts = ["def "]


def find_data() -> str:
    """The first folder that holds token files, else data/ if it holds anything, else nothing."""
    in_data = list_files("data") if Path("data").is_dir() else []
    on_kaggle = list_files(str(KAGGLE_INPUT)) if KAGGLE_INPUT.is_dir() else []
    for path in [*in_data, *sorted(Path().glob("*.*")), *on_kaggle]:
        if is_token_file(path) and not re.search("model|args", path.stem):  # pytorch_model.bin, training_args.bin
            return f"*{path.suffix}" if path.parent == Path() else str(dataset_folder(path))
    return "data" if in_data else ""


def demo_data() -> str:
    return str(Path(sysconfig.get_path("stdlib"), "*.py"))


def folder_for_the_demo(settings: Settings) -> str:
    """Where there is no data, the demo is the run, unless the default folder holds a real one."""
    out = Path(settings.out)
    if holds_demo(out):
        return settings.out
    if settings.out == "out":
        return DEMO_OUT if any(out.glob("*.pt")) else "out"
    if saves := named_saves(FolderConfig.from_settings(settings)):
        raise UserError(f"{saves[0]} is a run to resume, but its data is unknown: repeat its whole command.")
    return settings.out


def guess_tokens(data: str) -> float:
    """It goes by the bytes, since the tokenizer depends on the model's size, which depends on this."""
    try:
        files = list_files(data)
    except UserError:  # It is on the Hub, or a mistake that its reader explains.
        return math.inf
    return sum(path.stat().st_size // (2 if is_token_file(path) else 4) for path in files)


def load_corpus(
    settings: Settings,
    vocab_size: int,
    base: core.Pretrained | None,
    teacher: core.Pretrained | None,
    resume: Resume,
    tasks: EvalTasks,
) -> Corpus:
    """The tokenizer is the base's, the given one, the token files' or the teacher's, or a new one of that size."""
    files = [] if settings.subset else find_token_files(settings.data)
    train_files, val_files = split_token_files(settings.data, files, SourceFlags.from_settings(settings))
    began_without = resume.step and not resume.identity["tokenizer"] and not settings.tokenizer
    tokenizer = None if began_without else tokenizer_for(train_files + val_files, settings.tokenizer)
    if base:
        base = with_tokenizer(base, tokenizer)
        tokenizer = base.tokenizer if files else base.required_tokenizer(settings.base)
    elif teacher and not tokenizer:
        tokenizer = teacher.tokenizer if files else teacher.required_tokenizer(settings.teacher)
        fill_in(settings, vocab_size=teacher.model.vocab_size)
    template_kwargs = getattr(settings, "template_kwargs", "")
    if tokenizer:
        tokenizer = with_template_kwargs(tokenizer, template_kwargs)
    elif template_kwargs:
        raise UserError("--template_kwargs are for a chat template: give a --tokenizer with one, or leave them out.")
    defaults = data_defaults(settings, None if files else tokenizer, resume)
    options = replace(SelectOptions.from_settings(settings), tasks=tasks.contents, migration=defaults.migration)
    if files:
        train = [open_tokens(path, settings.token_dtype) for path in train_files]
        val = [open_tokens(path, settings.token_dtype) for path in val_files]
        spans, val = (train, val) if val else hold_out(train)
        kept = train
        if options.allow_overlap:
            core.warn(OVERLAP_WARNING)
        else:
            kept = without_held_tokens(spans, val, tokenizer, options.tasks, cache_dir_of(settings))
        lost_a_file = len({span.path for span in kept}) < len(train)
        return Corpus(tokenizer, sum(map(len, kept)), lambda _: ([kept], val), lambda: (spans, lost_a_file), defaults)
    wanted = tokenizer or settings.vocab_size or vocab_size
    text = text_corpus(settings, wanted, cache_dir_of(settings), defaults, options)

    def earlier() -> tuple[list[Span], bool]:
        return text.sides.trained_before(text.sides.held_hashes).spans(), text.sides.is_read_otherwise

    n_tokens = text.n_tokens if text.cached.in_parts else sum(map(len, text.read()[0][0]))
    return Corpus(text.tokenizer, n_tokens, text.read, earlier, defaults, text.cached.origin)


def text_corpus(
    settings: Settings, tokenizer: core.Tokenizer | int, cache: Path, defaults: DataDefaults, options: SelectOptions
) -> TextCorpus:
    source = Source(settings.data, val_path=settings.val_data, streaming=Source(settings.data).is_on_hub)
    (source,) = with_flags([source], SourceFlags.from_settings(settings))
    reading = Reading(
        skip_bad_rows=settings.skip_bad_rows,
        allow_special=settings.allow_special,
        template_date=defaults.template_date,
        reads_template_kwargs=defaults.reads_template_kwargs,
    )
    return TextCorpus(source, reading, tokenizer, cache, options)


def make_rows(
    settings: Settings, corpus: Corpus, model: core.LanguageModel, recut: bool
) -> tuple[core.Rows, core.Rows]:
    """Reads as much as the budget needs, prints what that is, and returns the training and validation rows."""
    TrainConfig.from_settings(settings)  # A mistake in them shows before the wait.
    seq_len = settings.seq_len
    n_parameters = count_parameters(model)
    if settings.stride and settings.stride > seq_len:
        raise UserError(f"--stride={settings.stride} is above --seq_len={seq_len} and would skip tokens: lower it.")
    wanted_tokens = planned_rows(settings, None, n_parameters) * seq_len / min(1, settings.epochs or 1)
    parts, val_spans = corpus.read(wanted_tokens)
    windows = partial(corpus.windows, model=model, seq_len=seq_len)
    train = [windows(spans, seed=settings.seed, stride=settings.stride, recut=recut) for spans in parts]
    val = windows(val_spans)

    n_tokens = sum(part.n_tokens for part in train)
    if n_tokens <= seq_len:
        cause = f"{settings.data} has {n_tokens} training tokens, less than one row of {seq_len}"
        raise UserError(f"{cause}: give more data, or lower --seq_len.")
    for side, rows in (("training", train[0]), ("validation", val)):
        if not rows.has_targets:
            raise UserError(f"the {side} data has no targets: it is empty, all padding, or its mask is all 0.")

    train_rows: core.Rows = train[0] if len(train) == 1 else Chained(train)
    if migration := corpus.defaults.migration:
        first = train[0]
        spans, is_read_otherwise = corpus.earlier()
        before = windows(spans, stride=settings.stride)
        known_as = continued_data(migration, first.fingerprint, first.origin, before.fingerprint, is_read_otherwise)
        first.fingerprint, first.origin = known_as
        train_rows = Chained(train, epoch_scale=max(1.0, len(before) / len(first)))
    epoch_rows = len(train_rows)
    n_rows = math.ceil(planned_rows(settings, epoch_rows, n_parameters))
    at_most = "at most " if settings.time_limit_min else ""
    core.say(f"data      {settings.data}: {n_tokens:,} training and {val.n_tokens:,} validation tokens")
    core.say(f"rows      {at_most}{n_rows:,} of {seq_len} tokens, from {epoch_rows:,} that were read")
    if corpus.tokenizer:
        print_example(settings.data, parts[0][0].cut(0, seq_len), corpus.tokenizer)
    return train_rows, val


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
