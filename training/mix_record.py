"""What a pretraining run stores of its mix, so that it resumes exactly, and so that a cooldown can change it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import core
from core import Settings, UserError
from loaders.corpus import Corpus
from loaders.dealing import deal
from loaders.packing import Chained
from loaders.read.source_flags import name_of
from loaders.read.splits import list_files
from loaders.windows import Windows
from runtime.distributed import read_on_rank_0
from runtime.files import digest
from runtime.resume import Resume
from training.tuning_data import reads_documents

_LEAST_TOKENS = 2**18  # Of a source that holds out the same documents alone as within a larger one


class MixRecord(NamedTuple):
    shares: dict[str, str]  # Of the sources that are trained on, as fractions
    shifts: list[int]  # See `Mixed`.
    rows: list[str]  # Their fingerprint and origin
    readings: dict[str, dict[str, Any]]  # How each source's files were read, which decides what it holds out
    held_out: dict[str, str]  # The fingerprint of each source's validation rows

    @classmethod
    def of(cls, corpus: Corpus, rows: Sequence[Chained], val_sets: Mapping[str, Windows]) -> MixRecord:
        shares = {source.spec.name: str(share) for source, share in zip(corpus.trained, corpus.shares, strict=True)}
        fingerprint = rows[0].fingerprint
        if len(rows) > 1:
            fingerprint = digest(repr([[own.fingerprint for own in rows], list(shares.values())]))
        origin = "".join(own.origin for own in rows)
        specs = [source.spec for source in corpus.sources]
        readings = {s.name: {"document_size": s.document_size, "by_suffix": s.formats.by_suffix} for s in specs}
        held_out = {name: own.fingerprint for name, own in val_sets.items()}
        return cls(shares, [0] * len(rows), [fingerprint, origin], readings, held_out)

    @classmethod
    def stored_in(cls, resume: Resume) -> MixRecord:
        """A run that stored none had one source."""
        if "mix" in resume.defaults:
            return cls(**resume.defaults["mix"])
        name = name_of(resume.settings.get("data", ""))
        reading = {"document_size": 0, "by_suffix": not reads_documents(resume)}
        return cls({name: "1"}, [0], [], {name: reading} if resume.step else {}, {})

    def counts(self, n_rows: int) -> dict[str, int]:
        """How far each source has been read after so many rows."""
        counts = deal(n_rows, list(map(Fraction, self.shares.values())))
        return {name: count + shift for name, count, shift in zip(self.shares, counts, self.shifts, strict=True)}


def changes_data(settings: Settings, resume: Resume) -> bool:
    """Whether a cooldown begins, and its command names other data than the trunk's did."""
    begins = bool(settings.cooldown_steps) and resume.step + settings.cooldown_steps == settings.max_steps
    names = ("data", "mix", "subset", "split")
    return begins and any(resume.settings.get(name, "") != getattr(settings, name, "") for name in names)


def continue_mix(new: MixRecord, corpus: Corpus, settings: Settings, resume: Resume) -> tuple[MixRecord, Sequence[str]]:
    """The record to store, and the fingerprint and origin by which the run knows its data.

    After a change of data, it keeps those that it began with, as its saves and best.pt have them. The record has the
    true ones, so any further change is still refused.
    """
    stored = MixRecord.stored_in(resume)
    as_before = resume.identity.get("data", ""), resume.identity.get("data files", new.rows[1])
    if stored.rows == new.rows:
        return new._replace(shifts=stored.shifts), as_before
    if not changes_data(settings, resume):
        if resume.step and stored.shares != new.shares and settings.mix and not (resume.is_guess or settings.dry_run):
            remedy = "give the same, or change it in a cooldown, with --resume_from, --cooldown_steps and a new --out"
            raise UserError(f"{resume.path} belongs to a run with --mix={resume.settings.get('mix', '')}: {remedy}.")
        return new, new.rows
    if not stored.rows and as_before[0] == new.rows[0]:  # The data has only moved.
        return new, new.rows
    if (corpus.tokenizer and corpus.tokenizer.vocabulary_digest) != resume.identity["tokenizer"]:
        remedy = (
            f"make token files with tools.prepare --tokenizer={resume.path}, and give the trunk's --tokenizer or none"
        )
        raise UserError(f"a cooldown keeps its trunk's tokenizer, and this data has another, or none: {remedy}.")

    core.say(f"cooldown  on other data from step {resume.step}, with the same tokenizer and optimizer")
    _warn_of_trained_validation(corpus, new, stored, resume.settings)
    # A source that the trunk had by the same name goes on with its next row. A new one begins with its first.
    done = stored.counts(resume.state["rows"])
    shifts = [done.get(name, 0) - count for name, count in new.counts(resume.state["rows"]).items()]
    agrees_with_rank_0 = read_on_rank_0(lambda: new.rows) == new.rows  # If not, the ranks must notice.
    return new._replace(shifts=shifts), as_before if agrees_with_rank_0 else new.rows


def _warn_of_trained_validation(corpus: Corpus, new: MixRecord, old: MixRecord, trunk: Mapping[str, Any]) -> None:
    """Documents are held out by their content. But blocks, and a small source's documents, depend on the whole."""
    data = trunk.get("data", "")
    was_one_source = not trunk.get("mix") and len(old.shares) == 1
    trained_on_all = was_one_source and bool(trunk.get("val_data"))
    was_by_suffix = any(reading["by_suffix"] for reading in old.readings.values())
    names = []
    for source in corpus.sources:
        spec = source.spec
        if spec.name in old.shares:
            is_held_alike = old.held_out.get(spec.name, new.held_out[spec.name]) == new.held_out[spec.name]
        else:
            is_cut_alike = (was_one_source and spec.corpus == data) or (
                spec.weight != 0 and source.n_tokens > _LEAST_TOKENS
            )
            is_read_alike = spec.formats.by_suffix == was_by_suffix
            is_held_alike = source.holds_out_documents and is_cut_alike and is_read_alike
        was_left_out = not was_one_source and spec.name not in old.shares and spec.corpus == data
        if (trained_on_all or not is_held_alike) and not (source.has_own_validation or was_left_out):
            with suppress(UserError):  # One of the two is on the Hub, or is gone.
                theirs, own = ({*map(Path.resolve, list_files(path))} for path in (data, spec.path))
                names += [spec.name] * bool(theirs & own)
    if names:
        cause = f"the trunk may have trained on what is now held out of {', '.join(names)}, so that loss is no test"
        core.warn(f"{cause}: go by --val_data, or give the trunk a --mix of these sources too.")
