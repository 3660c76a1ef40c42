"""The one look-up of the save that a command resumes from. Rank 0 reads the file once, and `Run` takes it from here."""

from __future__ import annotations

import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from json import dumps, loads
from pathlib import Path
from typing import Any, NamedTuple

from runtime.branching import check_branch, saves_at
from runtime.checkpoint import DamagedFile, ForeignFile, read_checkpoint
from runtime.console import UserError, say, warn
from runtime.distributed import read_on_rank_0
from runtime.env import KAGGLE_INPUT
from runtime.files import FileStamp, file_stamps, read_json
from runtime.flags import Settings
from runtime.identity import Identity
from runtime.overwriting import saves_in, settings_file
from runtime.plan import BUDGETS, FolderConfig
from runtime.tokenizer import Tokenizer

# Kaggle's inputs may hold other runs. These settings tell them apart before the data is read.
_TELLING_SETTINGS = (
    "size n_layer n_embd n_head n_kv_head d_ff qk_norm tie_embeddings rope_theta norm_eps seq_len seed optimizer"
).split()


class Save(NamedTuple):
    path: Path
    content: dict[str, Any]  # Its tensors are mapped from the file, and take no memory yet.


@dataclass(frozen=True)
class Resume:
    """What a recipe may need to know of the run that it resumes. For a new run it is empty, and `step` is 0."""

    path: str = ""
    step: int = 0
    state: Mapping[str, Any] = field(default_factory=dict)  # The fields of `TrainState`
    identity: Identity = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # What the run gave as `kept_defaults`
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_guess: bool = False  # It was found among Kaggle's inputs, and `Run` may yet find that it is another run's.
    # Only rank 0 has these.
    saves: list[Save] = field(default_factory=list, repr=False)
    stamps: tuple[FileStamp, ...] = ()

    @classmethod
    def of(cls, save: Save) -> Resume:
        stored = save.content["resume"]
        return cls(
            path=str(save.path),
            step=save.content["step"],
            state=stored["state"],
            identity=save.content["run"],
            defaults=stored["choices"],
            settings=loads(stored["settings"]),
        )

    def stored_tokenizer(self) -> Tokenizer | None:
        """Every rank must call it. It travels compressed, as the ranks' store takes no more than 8 MB."""

        def packed() -> str:
            return b64encode(zlib.compress(dumps(self.saves[0].content["tokenizer"]).encode(), 1)).decode()

        fields = loads(zlib.decompress(b64decode(read_on_rank_0(packed))))
        return Tokenizer(**fields | {"extra_stop_ids": tuple(fields["extra_stop_ids"])}) if fields else None

    def take_saves(self, config: FolderConfig) -> list[Save]:
        """Hands over what was read, so that it can be freed. Only files that have changed since are read again."""
        saves = self.saves.copy()
        self.saves.clear()
        is_spent = self.step and not saves
        return read_saves(config) if is_spent or _stamps(config) != self.stamps else saves


def find_resume(settings: Settings, **expected: Any) -> Resume:
    """Finds the latest sound save in `out`, or else in `resume_from`, or else this run's furthest on Kaggle.

    On Kaggle, a save must also have the `expected` values among its kept defaults. A cooldown's budget follows from the
    save, so that is set here.
    """
    config = FolderConfig.from_settings(settings)
    for name in _TELLING_SETTINGS:
        if getattr(settings, name, None) not in (None, "auto"):
            expected[name] = getattr(settings, name)
    on_this_rank: dict[str, Any] = {}

    def look_up() -> dict[str, Any]:
        on_this_rank["stamps"] = _stamps(config)
        saves = on_this_rank["saves"] = read_saves(config)
        found = [Resume.of(save) for save in saves]
        if not named_saves(config):
            found = [replace(resume, is_guess=True) for resume in found if _may_be_this_run(resume, config, expected)]
            found.sort(key=lambda resume: resume.settings.get("out") != config.out)
        return vars(found[0]) if found else {}

    resume = Resume(**read_on_rank_0(look_up) | on_this_rank)
    if getattr(settings, "cooldown_steps", None):
        _budget_cooldown(settings, read_on_rank_0(partial(_cooldown_end, resume, config, settings.cooldown_steps)))
    return resume


def read_saves(config: FolderConfig) -> list[Save]:
    """The latest sound one of those that the settings name, or else all on Kaggle, the furthest first."""
    if named := named_saves(config):
        save = _first_sound(named)
        if save.path.name == "previous.pt" and save.path != Path(config.resume_from):
            warn(f"{save.path.with_name('last.pt')} is damaged or gone: going back to step {save.content['step']}.")
        given = saves_at(config.resume_from) if config.resume_from else []
        if given and save.path.resolve() not in map(Path.resolve, given):
            check_branch(save.content, _first_sound(given).content, config)
        return [save]
    saves = []
    for path in _kaggle_saves(config):
        try:
            saves.append(_read_save(path))
        except UserError as error:
            warn_not_resumed(error)
    return sorted(saves, key=lambda save: save.content["step"], reverse=True)


def _first_sound(paths: list[Path]) -> Save:
    for path in paths:
        with suppress(DamagedFile):
            return _read_save(path)
    remedy = "restore it, or start a new run from the best.pt beside it, with --base and another --out"
    raise UserError(f"{paths[0]} is damaged, and there is no older save: {remedy}.")


def _read_save(path: Path) -> Save:
    try:
        content = read_checkpoint(path)
    except ForeignFile:
        raise foreign_file_error(path) from None
    if "resume" not in content:
        remedy = "give it as --base, or resume from a last.pt or a snapshot made with --keep_optimizer"
        raise UserError(f"{path} holds only weights: {remedy}.")
    return Save(path, content)


def foreign_file_error(path: Path) -> UserError:
    return UserError(f"{path} is another program's, and stays: to start from it, give --base={path} and another --out.")


def warn_not_resumed(error: UserError) -> None:
    cause = str(error).partition("\n")[0].rpartition(":")[0]
    warn(f"not resuming from there: {cause}.")


def named_saves(config: FolderConfig) -> list[Path]:
    """The saves in `out`, or else in `resume_from`, the latest first."""
    given = []
    if config.resume_from:
        source = config.resume_from
        given = saves_at(source)
        if not any(path.is_file() for path in given):
            raise UserError(f"--resume_from: there is no last.pt at {source}: give the folder of a run that has saved.")
    if config.overwrite or displaces_demo(config):
        return given
    return saves_in(Path(config.out)) or given


def _kaggle_saves(config: FolderConfig) -> list[Path]:
    return [] if config.overwrite else [*KAGGLE_INPUT.rglob("last.pt"), *KAGGLE_INPUT.rglob("previous.pt")]


def _stamps(config: FolderConfig) -> tuple[FileStamp, ...]:
    return file_stamps(named_saves(config) or _kaggle_saves(config))


def _may_be_this_run(resume: Resume, config: FolderConfig, expected: Mapping[str, Any]) -> bool:
    theirs = {**resume.identity, **resume.defaults}
    is_alike = all(theirs.get(name, value) == value for name, value in expected.items())
    return is_alike and bool(resume.identity["base"]) == bool(config.base)


def holds_demo(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return loads(settings_file(folder).read_bytes()).get("demo") is True
    return False


def displaces_demo(config: FolderConfig) -> bool:
    """A demo never stands in the way of a run on real data."""
    return not config.demo and holds_demo(Path(config.out))


def _cooldown_end(resume: Resume, config: FolderConfig, cooldown_steps: int) -> int:
    """The cooldown's last step."""
    if not resume.step or not named_saves(config):
        raise UserError("--cooldown_steps continues a saved run: name its folder, or a snapshot, as --resume_from.")
    earlier = resume.settings
    is_in_out = Path(resume.path).parent.resolve() == Path(config.out).resolve()
    # Until a cooldown has saved, its last.pt is a copy of the trunk's, and only settings.json is its own.
    own = read_json(settings_file(Path(config.out))) if is_in_out else {}
    if (own.get("cooldown_steps"), own.get("max_steps")) == (cooldown_steps, resume.step + cooldown_steps):
        return own["max_steps"]
    is_alike = earlier.get("cooldown_steps") == cooldown_steps
    if is_alike and (is_in_out or resume.step < earlier["max_steps"]):  # This very cooldown is under way.
        return earlier["max_steps"]
    if is_in_out:
        remedy = "give a new --out" if config.resume_from else "give that as --resume_from, and a new --out"
        raise UserError(f"a cooldown would write over the run in {config.out}: {remedy}.")
    floor = earlier.get("min_lr") or 0.0
    if earlier.get("lr") and resume.state["lr"] - floor < 0.1 * (earlier["lr"] - floor):
        warn(
            f"the learning rate of {resume.path} is near its floor already, so a cooldown gains little: branch from a "
            "run with --schedule=constant, or from an earlier snapshot."
        )
    return resume.step + cooldown_steps


def _budget_cooldown(settings: Settings, last_step: int) -> None:
    """Makes the cooldown's last step the only budget, so that plans and readers need know nothing of it."""
    displaced = []
    for name in (*BUDGETS, "rounds"):
        if value := getattr(settings, name, None):
            setattr(settings, name, None)
            if (name, value) != ("max_steps", last_step):
                displaced.append(f"{name}={value}")
    if displaced:
        say(f"cooldown  until step {last_step}, in place of {', '.join(displaced)}")
    settings.max_steps = last_step
    settings.patience = 0
