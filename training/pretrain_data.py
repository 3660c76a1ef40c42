"""Pretraining's data: finds its sources, and gives them a tokenizer."""

import math
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import core
from core import Settings, UserError
from interop.tokenizer_files import with_tokenizer
from interop.tokenizer_search import tokenizer_for
from loaders.corpus import Corpus, TextSource, TokenSource
from loaders.encode.examples import Reading
from loaders.encode.formats import with_template_kwargs
from loaders.read.data_files import Formats
from loaders.read.source import Source, is_local
from loaders.read.source_flags import (
    VAL_DATA,
    SourceFlags,
    check_sizes_are_known,
    corpus_sources,
    cut_as_one_corpus,
    is_json_list,
    name_of,
    val_data_source,
    weighted,
    with_flags,
)
from loaders.read.splits import files_of_split, list_files, splits_of
from loaders.select.selector import SelectOptions, Selector
from loaders.token_files import dataset_folder, find_token_files, is_token_file, open_tokens, split_token_files
from loaders.trained_tokenizer import trained_tokenizer
from runtime.distributed import read_on_rank_0
from runtime.env import KAGGLE_INPUT
from runtime.plan import FolderConfig
from runtime.resume import Resume, holds_demo, named_saves
from runtime.settings import fill_in
from training.eval_tasks import EvalTasks
from training.mix_record import MixRecord, changes_data
from training.planning import cache_dir_of
from training.tuning_data import DataDefaults, data_defaults, reads_documents

DEMO_OUT = "out/demo"

_TokenFiles = tuple[list[Path], list[Path]]  # For training, and for validation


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


def is_mix(settings: Settings) -> bool:
    """Without a mix, local paths with commas are one source, whose files may be its splits or shards."""
    paths = settings.data.split(",")
    has_a_stream = len(paths) > 1 and not all(is_local(path.strip()) for path in paths)
    return bool(settings.mix) or is_json_list(settings.data) or has_a_stream


def choose_sources(settings: Settings, resume: Resume) -> list[Source]:
    formats = Formats(markup=settings.markup, by_suffix=not (reads_documents(resume) or changes_data(settings, resume)))
    sources = [Source(settings.data, name_of(settings.data), streaming=not is_local(settings.data))]
    if is_mix(settings):
        sources = weighted(corpus_sources(settings.data, formats, settings.split, is_token_file), settings.mix)
    sources = [replace(source, streaming=source.streaming is not False, formats=formats) for source in sources]
    sources = with_flags(sources, SourceFlags.from_settings(settings))
    check_sizes_are_known(sources)
    if any(source.corpus and not _token_files_in(source) for source in sources):
        sources = cut_as_one_corpus(sources)
    if not resume.is_guess:
        sources = [_read_as_before(source, MixRecord.stored_in(resume)) for source in sources]
    if is_mix(settings) and settings.val_data:
        return _with_val_data(sources, settings.val_data)
    return [replace(source, val_path=settings.val_data) for source in sources]


def _read_as_before(source: Source, stored: MixRecord) -> Source:
    """A source that a cooldown keeps must hold out the same text, whatever is now beside it."""
    if reading := stored.readings.get(source.name):
        formats = replace(source.formats, by_suffix=reading["by_suffix"])
        return replace(source, document_size=reading["document_size"], formats=formats)
    return source


def _with_val_data(sources: Sequence[Source], val_data: str) -> list[Source]:
    """It validates the whole mix, as a source that is only evaluated."""
    if _token_files_in(Source(val_data)):
        return [*sources, Source(val_data, VAL_DATA, weight=0.0)]
    held = val_data_source(sources[0], val_data)
    sources = [replace(source, val_path=val_data, shares_val_path=True) for source in sources]
    return [*sources, held]


def tokens_by_file_sizes(data: str) -> float:
    try:
        files = list_files(data)
    except UserError:  # It is on the Hub, or a mistake that its reader explains.
        return math.inf
    return sum(path.stat().st_size // (2 if is_token_file(path) else 4) for path in files if path.exists())


def guess_tokens(sources: Sequence[Source], cache: Path) -> float:
    """In an epoch. It goes by the bytes, since the tokenizer depends on the model's size, which depends on this."""

    def guess(source: Source) -> float:
        is_text = not source.needs_datasets and not _token_files_in(source)
        if is_text and (source.has_documents or source.only_loose_files):  # Of a page, little is text.
            return source.text_bytes(cache) / 4
        return tokens_by_file_sizes(source.path)

    trained = [(source.weight, guess(source)) for source in sources if source.weight != 0]
    if len(trained) == 1 or trained[0][0] is None:
        return sum(n_tokens for _, n_tokens in trained)
    top_weight, n_tokens = max((weight or 0, n_tokens) for weight, n_tokens in trained)
    return n_tokens * sum(weight or 0 for weight, _ in trained) / top_weight


def _token_files_in(source: Source) -> list[Path]:
    files = [] if source.subset else find_token_files(source.path)
    return list(filter(source.is_own, files))


def _split_token_files(source: Source, settings: Settings, is_alone: bool) -> _TokenFiles:
    files = _token_files_in(source)
    if source.name == VAL_DATA and source.weight == 0:
        splits = splits_of(files)
        return [], files_of_split(splits, settings.val_split or "val") or files
    flags = SourceFlags.from_settings(settings)
    flags = replace(flags, split=source.split, val_split=source.val_split or flags.val_split * is_alone)
    return split_token_files(source.path, files, flags if is_alone else replace(flags, val_data=""))


def load_corpus(
    settings: Settings,
    sources: Sequence[Source],
    vocab_size: int,
    base: core.Pretrained | None,
    teacher: core.Pretrained | None,
    resume: Resume,
    tasks: EvalTasks,
) -> tuple[Corpus, DataDefaults]:
    """Where no tokenizer is at hand, one of `vocab_size` ids is trained."""
    token_files = {source.name: _split_token_files(source, settings, len(sources) == 1) for source in sources}
    texts = [source for source in sources if not any(token_files[source.name])]
    files = [path for train, val in token_files.values() for path in train + val]
    tokenizer = _given_tokenizer(settings, files, bool(texts), base, teacher, resume)
    defaults = data_defaults(settings, tokenizer if texts else None, resume)
    defaults = defaults._replace(reads_documents=defaults.reads_documents or changes_data(settings, resume))
    options = replace(SelectOptions.from_settings(settings), tasks=tasks.contents, migration=defaults.migration)
    cache = cache_dir_of(settings)

    opened: dict[str, TextSource | TokenSource] = {}
    if texts:
        if files and not tokenizer:
            raise UserError(f"to mix {files[0]} with text, give the --tokenizer that it was made with.")
        wanted = tokenizer or settings.vocab_size or vocab_size
        tokenizer, text_sources = open_texts(settings, texts, wanted, cache, defaults, options)
        opened |= {source.spec.name: source for source in text_sources}
    for source in sources:
        if source.name not in opened:
            train, val = ([open_tokens(p, settings.token_dtype) for p in paths] for paths in token_files[source.name])
            opened[source.name] = TokenSource(source, train, val)
    return Corpus([opened[source.name] for source in sources], tokenizer, cache, options), defaults


def _given_tokenizer(
    settings: Settings,
    token_files: list[Path],
    has_text: bool,
    base: core.Pretrained | None,
    teacher: core.Pretrained | None,
    resume: Resume,
) -> core.Tokenizer | None:
    """The base's, the user's, the token files', the teacher's, or that of the run which is resumed."""
    began_without = resume.step and not resume.identity["tokenizer"] and not settings.tokenizer
    tokenizer = None if began_without else tokenizer_for(token_files, settings.tokenizer)
    if base:
        base = with_tokenizer(base, tokenizer)
        tokenizer = base.required_tokenizer(settings.base) if has_text else base.tokenizer
    elif teacher and not tokenizer:
        tokenizer = teacher.required_tokenizer(settings.teacher) if has_text else teacher.tokenizer
        fill_in(settings, vocab_size=teacher.model.vocab_size)
    elif not (tokenizer or token_files) and resume.step and not resume.is_guess:  # A cooldown's text may be new.
        is_same_size = settings.vocab_size in (None, resume.identity.get("vocab_size"))
        tokenizer = resume.stored_tokenizer() if is_same_size else None
    template_kwargs = getattr(settings, "template_kwargs", "")
    if template_kwargs and not tokenizer:
        raise UserError("--template_kwargs are for a chat template: give a --tokenizer with one, or leave them out.")
    return tokenizer and with_template_kwargs(tokenizer, template_kwargs)


def open_texts(
    settings: Settings,
    sources: Sequence[Source],
    tokenizer: core.Tokenizer | int,
    cache: Path,
    defaults: DataDefaults,
    options: SelectOptions,
) -> tuple[core.Tokenizer, list[TextSource]]:
    """If `tokenizer` is a vocabulary size, it first trains one of that size."""
    reading = Reading(
        skip_bad_rows=settings.skip_bad_rows,
        allow_special=settings.allow_special,
        template_date=defaults.template_date,
        reads_template_kwargs=defaults.reads_template_kwargs,
    )
    for source in sources:
        source.say_files("train" if source.weight != 0 else "only evaluated")
    if isinstance(tokenizer, int):
        tokenizer = trained_tokenizer(sources, reading, tokenizer, cache, bool(options.migration))
    return tokenizer, [TextSource(source, reading, tokenizer, cache, options) for source in sources]


def text_corpus(settings: Settings, tokenizer: core.Tokenizer | int, cache: Path) -> tuple[core.Tokenizer, TextSource]:
    """One source of text, read outside a run."""
    source = Source(settings.data, val_path=settings.val_data, streaming=not is_local(settings.data))
    defaults = data_defaults(settings, None if isinstance(tokenizer, int) else tokenizer, Resume())
    options = SelectOptions.from_settings(settings)
    sources = with_flags([source], SourceFlags.from_settings(settings))
    tokenizer, (text,) = open_texts(settings, sources, tokenizer, cache, defaults, options)
    text.leave_out(Selector([text.sides.split], options, cache), [])
    return tokenizer, text
