"""Fits a tuning run to the model, the data and the machine, and prints its plan and its results."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

import core
from core import Settings
from loaders.cache import cache_dir_of
from loaders.chat import RESPONSE_CUT
from loaders.mixing import Mix
from loaders.preview import print_example
from loaders.source import Source

# Without a CUDA GPU, a default budget is capped at about half an hour of compute.
_AFFORDABLE_FLOPS = {"cpu": 2e14, "mps": 2e15}
_HEAVY_REPETITION = 5


def machine_of(settings: Settings) -> str:
    return core.planned_device(settings).type


def fit_model(
    settings: Settings, start: core.Pretrained, gpu_seq_len: int, lr: float, least_eval_tokens: int = 4096
) -> None:
    """Fills in the defaults that depend on the model and the machine. `lr` is the default for full fine-tuning."""
    on_gpu, n_parameters = machine_of(settings) == "cuda", core.count_parameters(start.model)
    core.fill_in(settings, seq_len=min(start.model.context, gpu_seq_len if on_gpu else 512))
    core.fill_in(settings, eval_tokens=2**20 if on_gpu else max(least_eval_tokens, int(2.5e11 / n_parameters)))
    if settings.lora_rank:  # LoRA does best at about ten times the learning rate
        core.fill_in(settings, optimizer="adamw", lr=max(lr, min(10 * lr, 1e-3)))
    core.fill_in(settings, optimizer=start.optimizer or "adamw", lr=lr)


def fit_budget(settings: Settings, model: core.LanguageModel, mix: Mix, most_tokens: float, most_rows: int) -> None:
    """The default budget is 3 epochs of a small dataset or 1 of a large one, capped at what this machine can finish.

    The default `global_tokens` gives that budget at least 100 steps. It ignores the user's budget, which can
    therefore be raised on resuming.
    """
    epoch_tokens = math.inf if mix.heaviest.cached.in_parts else len(mix) * settings.seq_len
    tokens = fill_in_budget(settings, model, epoch_tokens, most_tokens)
    rows = min(core.power_of_two_below(tokens / (100 * settings.seq_len)), max(1, most_rows))
    core.fill_in(settings, global_tokens=rows * settings.seq_len)


def fill_in_budget(settings: Settings, model: core.LanguageModel, epoch_tokens: float, most_tokens: float) -> int:
    """Returns the default budget's tokens, whether or not the user has given another."""
    affordable = _AFFORDABLE_FLOPS.get(machine_of(settings), math.inf) / (6 * core.count_parameters(model))
    epochs = 3.0 if epoch_tokens < 3e7 else 1.0
    tokens = math.ceil(min(most_tokens, affordable, epochs * epoch_tokens))
    if not core.has_budget(settings):
        settings.epochs, settings.tokens = epochs, tokens
    return tokens


def fit_seq_len(settings: Settings, mix: Mix, least: int, most: int) -> None:
    """Rows as short as the longest example allows, which makes attention cheap."""
    if not any(source.cached.in_parts for source in mix.sources):
        longest = max(int(part.lengths.max()) for s in mix.sources for part in (*s.cached.parts, s.val_documents))
        core.fill_in(settings, seq_len=min(most, max(least, 128 * math.ceil(longest / 128))))
    core.fill_in(settings, seq_len=most)


def narrowness(model: core.LanguageModel) -> float:
    """1 up to a width of 256, and then 256 / width. Default learning rates fall with it."""
    width = max(256, model.head.size(1)) if model.head is not None else 1024
    return 256 / width


def needs_little(settings: Settings, model: core.LanguageModel, sources: Sequence[Source]) -> bool:
    """Whether the budget takes under a quarter of the data, at 4 bytes to a token and the largest default step."""
    n_parameters, machine = core.count_parameters(model), machine_of(settings)
    tokens = _AFFORDABLE_FLOPS.get(machine, math.inf) / (6 * n_parameters)
    if core.has_budget(settings):
        trial = Settings(**vars(settings))
        core.fill_in(trial, seq_len=min(model.context, 2048), global_tokens=2**16)
        tokens = core.planned_rows(trial, None, n_parameters, machine) * trial.seq_len
    return tokens < math.inf and 16 * tokens < sum(source.stored_bytes(cache_dir_of(settings)) for source in sources)


def _epoch_rows(mix: Mix) -> int | None:
    return len(mix) if mix.heaviest.cached.is_complete else None


def fit_eval_every(settings: Settings, n_steps: float) -> None:
    core.fill_in(settings, eval_every=int(min(500, max(10, n_steps / 10))))


def budget_steps(settings: Settings, mix: Mix) -> float:
    """The planned steps: infinite if only a time limit, or the end of a huge source, will stop the run."""
    return core.trial_plan(settings, _epoch_rows(mix)).steps


def make_plan(settings: Settings, model: core.LanguageModel, tokenizer: core.Tokenizer, mix: Mix) -> None:
    """Reads as much as the budget needs, and prints what will be trained on."""

    core.TrainConfig.from_settings(settings)  # so that a dry run also finds a mistake in the settings

    def most_rows() -> float:
        return core.planned_rows(settings, _epoch_rows(mix), core.count_parameters(model), machine_of(settings))

    mix.read_for(most_rows())
    n_rows, is_timed = math.ceil(most_rows()), bool(settings.time_limit_min)
    fill = _print_sources(mix, n_rows, is_timed) / settings.seq_len
    parts = [part for source in mix.sources if source.share for part in source.cached.parts]
    targets = sum(part.n_targets for part in parts) / sum(len(part.span) for part in parts)
    core.say(
        f"rows      {'at most ' if is_timed else ''}{n_rows:,} of {settings.seq_len} tokens, {fill:.1%} full; "
        f"{targets:.1%} of the tokens are targets"
    )
    documents = next(part for part in mix.heaviest.cached.parts if len(part.lengths))
    sides = [", chosen", ", rejected"] if mix.rows_per_group == 2 else [""]
    for index, side in enumerate(sides):
        print_example(mix.heaviest.name + side, documents.document(index), tokenizer)


def _print_sources(mix: Mix, n_rows: int, is_timed: bool) -> float:
    """Prints the table of sources, and returns the mean number of tokens in a row."""
    names = [source.name for source in mix.sources]
    documents = np.array([sum(part.n_documents for part in s.packed) for s in mix.sources])
    tokens = np.array([sum(part.n_tokens for part in s.packed) for s in mix.sources])
    epochs = np.array(mix.counts(n_rows)) / [max(1, len(s.rows)) for s in mix.sources]
    document_shares, token_shares = (epochs * counts / (epochs @ counts) for counts in (documents, tokens))
    width = max(map(len, ["source", *names]))
    core.say(f"{'source':<{width}}   documents         tokens  held out  of documents  of tokens  epochs")
    for index, source in enumerate(mix.sources):
        more = " " if source.cached.is_complete else "+"
        core.say(
            f"{names[index]:<{width}} {documents[index]:>11,} {tokens[index]:>14,}{more}"
            f"{len(source.held_hashes):>9,} "
            f"{document_shares[index]:>13.1%} {token_shares[index]:>10.1%} {epochs[index]:>7.2f}"
        )
        account = source.cached.account
        for line in account.lines():
            core.say(f"  {line}")
        for line in source.val_documents.account.lines() if source.spec.validation else ():
            core.say(f"  in its validation data, {line}")
        if source.cached.first_share < 1 and not source.cached.is_complete:
            core.say("  only an even sample is read, since the budget needs no more")
        if account.counts[RESPONSE_CUT] > documents[index] / 4:
            core.warn(f"many responses in {names[index]} are cut, and will not teach when to stop: raise --seq_len.")
        if epochs[index] > _HEAVY_REPETITION and not is_timed:
            core.warn(f"{names[index]} is repeated {epochs[index]:.0f} times: lower its weight, or the budget.")
    return epochs @ tokens / n_rows


def _scores_on_the_last_questions(rows: Sequence[Mapping[str, str]]) -> dict[str, list[float]]:
    """Of the probes and each task. Their columns come with a digest of what was asked."""
    last = next((row for row in reversed(rows) if "val_loss" in row or "val_reward" in row), {})
    history = {}
    for name in last:
        digest = f"{name.rpartition('/')[0]}/digest"
        if name != digest and (digest in last or name.startswith("probes/")):
            history[name] = [float(row[name]) for row in rows if name in row and row.get(digest) == last.get(digest)]
    return history


def print_before_and_after(run: core.Run, mix: Mix, groups: Mapping[str, Sequence[str]] | None = None) -> None:
    """Both are always of the same data, though a resumed run may have been given other."""
    since = run.state.validated_since
    losses = {name: values for name in mix.val_sets if (values := run.metrics.history(f"val_loss/{name}", since))}
    history = {f"val_loss/{name}": values for name, values in losses.items()}
    for group, names in (groups or {}).items():  # not from the log, where it may have had other members
        if members := [name for name in names if name in losses]:
            ends = ({name: losses[name][end] for name in members} for end in (0, -1))
            history[f"val_loss/{group}"] = list(map(mix.weighted_mean, ends))
    _print_changes(run, history, "val_loss")


def print_validation_changes(run: core.Run, best_by: str) -> None:
    """Likewise, for all the `val_` columns of a run that logs more than losses."""
    names = dict.fromkeys(name for row in run.metrics.rows for name in row if name.startswith("val_"))
    history = {name: values for name in names if (values := run.metrics.history(name, run.state.validated_since))}
    _print_changes(run, history, best_by)


def _print_changes(run: core.Run, history: dict[str, list[float]], usual_best_by: str) -> None:
    since, history = run.state.validated_since, history | _scores_on_the_last_questions(run.metrics.rows)
    if since:
        core.say(f"The validation data changed, so `before` is step {since}.")
    width = max(map(len, history), default=0)
    core.say(f"{'':<{width}}    before     after")
    for name, values in history.items():
        core.say(f"{name:<{width}} {values[0]:>9.4f} {values[-1]:>9.4f}  ({values[-1] - values[0]:+.4f})")
    best_by = run.config.best_on if run.config.best_on in history else usual_best_by
    sign = 1 if best_by.endswith("loss") else -1
    deciding = [sign * value for value in run.metrics.history(best_by, max(since, 1))]
    if deciding and min(deciding) < deciding[-1]:
        core.say("That is the last step. An earlier one was better: it is best.pt, which tools.export takes.")
