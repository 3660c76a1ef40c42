"""A training recipe's settings: its defaults, then a file's or those of the run that goes on, then the flags."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from json import dumps, loads
from pathlib import Path
from typing import Any

import core
from core import Settings, UserError
from interop.slurm import take_ranks_from_slurm

_BUDGETS = ("max_steps", "tokens", "epochs", "time_limit_min")
_RUN_LENGTHS = (*_BUDGETS, "cooldown_steps", "rounds")
_DATA_SETTINGS = ("data", "sources", "demo")
# What settings.json records of one launch, and no later one takes over
_OF_THE_LAUNCH = ("overwrite", "overwritten_by", "config", "device_name", "world_size", "versions", "rows_per_group")
# What a repeated run chooses again, if the first one chose it: these suit the machine, or follow from the rest.
_CHOSEN_AGAIN = ("device", "dtype", "compile", "batch_size", "grad_accum_steps", "warmup_steps", "export_hf")
# What a run that goes on does not choose again, though another machine would give other defaults
_KEPT_ON_ANY_MACHINE = ("seq_len", "global_tokens", "eval_tokens", "max_new_tokens")
_CHANGE_NO_RESULT = (
    "config", "out", "cache_dir", "overwrite", "dry_run", "plan_for", "device", "compile", "shard", "tracker",
)  # fmt: skip
# These run code, or write outside the folder.
_NEVER_IMPLIED = ("model", "import_module", "trust_remote_code", "checkpoint_path", "reward")


def read_run_settings(recipe: str, flags: Mapping[str, Any]) -> Settings:
    """As `core.read_settings`. `left_open` in the result names the settings that the run is left to choose."""
    take_ranks_from_slurm()
    settings = core.read_settings(recipe, flags)
    if settings.config:
        settings = _with_file(recipe, flags, Path(settings.config))
    elif not any(getattr(settings, name, "") for name in _DATA_SETTINGS):
        settings = _with_stored(recipe, flags, settings)
    settings.left_open = [name for name, value in vars(settings).items() if value in (None, "auto", "", [])]
    if settings.cooldown_steps:
        _budget_cooldown(settings)
    return settings


def _with_file(recipe: str, flags: Mapping[str, Any], path: Path) -> Settings:
    """A run's settings.json repeats that run. With a flag that changes it, the defaults follow, as they first did."""
    values = _read_on_rank_0(partial(_read_config, path))
    if "versions" in values:
        if "left_open" not in values:
            core.warn(f"{path} is from an older release: defaults that it does not list may have changed since.")
        if values.pop("checkpoint_path", ""):
            core.warn(f"the checkpoint_path in {path} is left out, since it holds that run's model.")
        values = _of_a_run(values, flags, is_repeat=all(name in _CHANGE_NO_RESULT for name in flags))
    return _under_flags(recipe, values, flags, path)


def _with_stored(recipe: str, flags: Mapping[str, Any], settings: Settings) -> Settings:
    """Without data, the command goes on with the run in `out`, or else in `resume_from`."""
    folders = [Path(settings.out)]
    if settings.resume_from:
        source = Path(settings.resume_from)
        source = source if source.is_dir() else source.parent
        folders = [*folders, source] if core.saves_in(folders[0]) and not settings.overwrite else [source]
    path, stored = _read_on_rank_0(partial(_first_stored, folders))
    found_its_data = "data" in stored.get("left_open", ["data"]) and not stored.get("sources")
    if "versions" not in stored or (found_its_data and not {"out", "resume_from"} & flags.keys()):
        return settings  # it may be the whole command again, with constants that were edited since
    values = _of_a_run(stored, flags, is_repeat=False)
    if settings.overwrite and not any(values.get(name) for name in _DATA_SETTINGS):
        return settings  # that run found its data by itself, so this may be a whole command
    risky = [*_NEVER_IMPLIED, *(["eval_tasks"] if _names_a_reward(values.get("eval_tasks")) else [])]
    if unsaid := [f"--{name}={values[name]}" for name in risky if values.get(name) and name not in flags]:
        raise UserError(f"the run in {Path(path).parent} was given {' '.join(unsaid)}: if you trust it, give it again.")
    values["out"] = settings.out
    if not settings.overwrite:
        values |= {name: stored[name] for name in _KEPT_ON_ANY_MACHINE if name in stored}
    if not Path(values.get("resume_from", "")).exists():
        values.pop("resume_from")  # it has saves of its own by now
    has_moved = Path(stored.get("out", "")).resolve() != Path(path).parent.resolve()
    core.say(f"settings  from {path}" + (", whose paths start where the run was launched" if has_moved else ""))
    return _under_flags(recipe, values, flags, Path(path))


def _names_a_reward(eval_tasks: object) -> bool:
    """Which is a Python file that would be run."""
    try:
        entries: Any = loads(eval_tasks) if isinstance(eval_tasks, str) else eval_tasks
        return any(key.strip().lower() == "reward" for entry in entries for key in entry)
    except (ValueError, TypeError, AttributeError, RecursionError):  # paths
        return False


def _first_stored(folders: Sequence[Path]) -> tuple[str, dict[str, Any]]:
    paths = [folder / "settings.json" for folder in folders if (folder / "settings.json").is_file()]
    return (str(paths[0]), _read_config(paths[0])) if paths else ("", {})


def _read_on_rank_0(read: Callable[[], Any]) -> Any:
    """Nodes need share no folder. A refusal ends all ranks: srun would leave the others waiting."""
    answer = {}
    try:
        answer = {"result": read()} if core.rank() == 0 else {}
    except UserError as error:
        answer = {"refusal": str(error)}
    answer = loads(core.text_of_rank_0(dumps(answer, default=str)))
    if "refusal" in answer:
        raise UserError(answer["refusal"])
    return answer["result"]


def _of_a_run(stored: Mapping[str, Any], flags: Mapping[str, Any], is_repeat: bool) -> dict[str, Any]:
    """The settings in a run's settings.json. Unless it is repeated, only those that were given, or edited since."""
    values = {name: value for name, value in stored.items() if name not in _OF_THE_LAUNCH}
    chosen = values.pop("left_open", None)
    if not isinstance(chosen, dict):  # format 1 does not tell what was given
        chosen = _likely_chosen(stored, flags)
    for name, value in chosen.items():
        if values.get(name) == value and (name in _CHOSEN_AGAIN or not is_repeat):
            values.pop(name, None)
    if values.get("demo"):
        values.pop("data", None)
    if any(name in flags for name in _RUN_LENGTHS):  # or the old budget would still end the run
        values = {name: value for name, value in values.items() if name not in _RUN_LENGTHS}
    return values


def _likely_chosen(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    names = ["device", "compile", *(["max_steps"] if stored.get("rounds") else [])]
    device = core.pick_device(flags.get("device", "auto"))
    is_same_kind = str(stored.get("device")).startswith(device.type)
    if not (is_same_kind and stored.get("dtype") == "float32"):  # which may have been asked for, and runs anywhere
        names.append("dtype")
    factors = (stored.get(name) or 0 for name in ("batch_size", "grad_accum_steps", "seq_len"))
    if core.world_size() * math.prod(factors) != stored.get("global_tokens"):  # they would change the step
        names += ["batch_size", "grad_accum_steps"]
    usual_min_lr = stored.get("lr", 0) / 10 if stored.get("schedule") == "cosine" else 0
    return {name: stored.get(name) for name in names} | {"min_lr": usual_min_lr}


def _under_flags(recipe: str, values: Mapping[str, Any], flags: Mapping[str, Any], path: Path) -> Settings:
    if any(flags.get(name) for name in _DATA_SETTINGS):
        values = {name: value for name, value in values.items() if name not in _DATA_SETTINGS}
    try:
        return core.read_settings(recipe, {**values, **flags})
    except UserError as error:
        doubt = " If another recipe wrote the file, run that one." if path.name == "settings.json" else ""
        raise UserError(f"in {path}, {error}{doubt}") from None


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no file --config={path}: name a TOML or JSON file, or a run's settings.json.")
    content = path.read_bytes()
    try:
        values = loads(content) if path.suffix.lower() == ".json" else _parse_toml(content)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if path.suffix.lower() == ".json" else "TOML"
        raise UserError(f"{path} is not valid {kind} ({core.first_line(error)}): mend it.") from None
    if not isinstance(values, dict) or not values:
        raise UserError(f'{path} holds no settings: write them as lr = 0.001, or in JSON as {{"lr": 0.001}}.')
    for name, value in values.items():
        if (isinstance(value, dict) and name not in ("versions", "left_open")) or name == "help":
            raise UserError(f"in {path}, {name} is no plain setting: give each at the top level, as its flag has it.")
    values = {name.replace("-", "_"): value for name, value in values.items()}
    for name in ("data", "val_data", "replay_sources", "eval_tasks"):  # their flags take names with commas
        if isinstance(values.get(name), list) and all(isinstance(item, str) for item in values[name]):
            values[name] = ",".join(values[name])
    return values


def _parse_toml(content: bytes) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        with core.needs("TOML on Python 3.10", "pip install tomli"):
            import tomli as tomllib
    return tomllib.loads(content.decode(core.guess_encoding(content)))


def _budget_cooldown(settings: Settings) -> None:
    """Makes the cooldown's last step the only budget, so that plans and readers need know nothing of it."""
    last_step = _read_on_rank_0(partial(_last_step, settings))
    budgets = {name: value for name in (*_BUDGETS, "rounds") if (value := getattr(settings, name, None))}
    if others := [f"{name}={value}" for name, value in budgets.items() if (name, value) != ("max_steps", last_step)]:
        core.say(f"cooldown  until step {last_step}, in place of {', '.join(others)}")
    vars(settings).update(dict.fromkeys(budgets), max_steps=last_step, patience=0)


def _last_step(settings: Settings) -> int:
    out = Path("out/demo" if settings.out == "out" and getattr(settings, "demo", False) else settings.out)
    for path in core.named_saves(settings):
        try:
            saved = core.read_checkpoint(path)
        except UserError:  # `core.Run` says what is wrong with a save
            continue
        earlier = loads(saved.get("resume", {}).get("settings", "{}"))
        is_in_out = path.parent.resolve() == out.resolve()
        is_alike = earlier.get("cooldown_steps") == settings.cooldown_steps
        if is_alike and (is_in_out or saved["step"] < earlier["max_steps"]):  # this cooldown, under way
            return earlier["max_steps"]
        if is_in_out:
            raise UserError(
                f"a cooldown would write over the run in {out}: give that as --resume_from, and a new --out."
            )
        _warn_if_decayed(saved.get("resume", {}).get("state", {}), earlier, path)
        return saved["step"] + settings.cooldown_steps
    raise UserError("--cooldown_steps goes on from a saved run: name its folder, or a snapshot, as --resume_from.")


def _warn_if_decayed(state: Mapping[str, Any], earlier: Mapping[str, Any], path: Path) -> None:
    if earlier and state["lr"] - earlier["min_lr"] < 0.1 * (earlier["lr"] - earlier["min_lr"]):
        core.warn(
            f"the learning rate of {path} is near its floor already, so a cooldown gains little: branch from a run "
            "with --schedule=constant, or from an earlier snapshot."
        )
