"""Fits a tuning run to the model, the data and the machine, and says what it will do and what it did."""

import math
from itertools import groupby

import core
from core import Settings
from loaders.mixing import Ingredient, Mix, deal

# The arithmetic that a default budget may take where there is no CUDA GPU: about half an hour's.
_AFFORDABLE_FLOPS = {"cpu": 2e14, "mps": 2e15}
_HEAVY_REPETITION = 5


def _machine(settings: Settings) -> str:
    """A dry run may plan for a device that is not here."""
    if settings.dry_run and settings.device != "auto":
        return settings.device.partition(":")[0]
    return core.pick_device(settings.device).type


def fit_model(settings: Settings, start: core.Pretrained, gpu_seq_len: int) -> None:
    """Chooses what follows from the model and the machine."""
    on_gpu, n_parameters = _machine(settings) == "cuda", core.count_parameters(start.model)
    core.fill_in(settings, seq_len=min(start.model.context, gpu_seq_len if on_gpu else 512))
    core.fill_in(settings, eval_tokens=2**20 if on_gpu else max(2048, int(1e12 / n_parameters)))
    core.fill_in(settings, optimizer=start.optimizer or "adamw")


def default_budget(settings: Settings, model: core.LanguageModel, mix: Mix, gpu_tokens: float) -> tuple[float, int]:
    """Epochs and tokens: a few passes over little data or one over much, and no more than this machine can finish."""
    affordable = _AFFORDABLE_FLOPS.get(_machine(settings), math.inf) / (6 * core.count_parameters(model))
    epoch_tokens = math.inf if mix.heaviest[1].cached.in_parts else len(mix) * settings.seq_len
    epochs = 3.0 if epoch_tokens < 3e7 else 1.0
    return epochs, int(min(gpu_tokens, affordable, epochs * epoch_tokens))


def fit_step(settings: Settings, budget_tokens: int, largest_rows: int) -> None:
    """Chooses a step that gives the default budget at least 100 of them. A user's budget changes no step."""
    rows = 1 << (budget_tokens // (100 * settings.seq_len)).bit_length() >> 1
    core.fill_in(settings, global_tokens=settings.seq_len * max(1, min(rows, largest_rows)))


def _planned_rows(settings: Settings, model: core.LanguageModel, mix: Mix) -> float:
    epoch_rows = len(mix) if mix.heaviest[1].cached.is_complete else None
    return core.planned_rows(settings, epoch_rows, core.count_parameters(model), _machine(settings))


def planned_steps(settings: Settings, model: core.LanguageModel, mix: Mix) -> float:
    """Infinite if only the clock, or the end of a huge source, can tell."""
    untimed = Settings(**vars(settings) | {"time_limit_min": None})
    return _planned_rows(untimed, model, mix) / _planned_rows(Settings(**vars(untimed) | {"max_steps": 1}), model, mix)


def make_plan(settings: Settings, model: core.LanguageModel, tokenizer: core.Tokenizer, mix: Mix) -> None:
    """Reads as much as the budget needs, and prints what will be trained on."""
    mix.read_for(_planned_rows(settings, model, mix))
    n_rows = int(_planned_rows(settings, model, mix))
    counts = deal(n_rows, mix.shares)
    documents, tokens = (
        [count * _total(i, unit) / max(1, len(i.rows)) for i, count in zip(mix.ingredients, counts, strict=True)]
        for unit in ("n_documents", "n_tokens")
    )
    width = max(len("source"), *(len(ingredient.name) for ingredient in mix.ingredients))
    core.say(f"{'source':<{width}}   documents         tokens  held out  of documents  of tokens  epochs")
    for index, ingredient in enumerate(mix.ingredients):
        epochs, more = counts[index] / max(1, len(ingredient.rows)), " " if ingredient.cached.is_complete else "+"
        core.say(
            f"{ingredient.name:<{width}} {_total(ingredient, 'n_documents'):>11,} {_total(ingredient, 'n_tokens'):>14,}"
            f"{more}{len(ingredient.held_hashes):>9,} {documents[index] / sum(documents):>13.1%} "
            f"{tokens[index] / sum(tokens):>10.1%} {epochs:>7.2f}"
        )
        for note, count in ingredient.cached.notes.most_common():
            core.say(f"  {count:,} {note}")
        if epochs > _HEAVY_REPETITION and not settings.time_limit_min:
            core.warn(
                f"{ingredient.name} is repeated {epochs:.0f} times and may be learned by heart: "
                "lower its weight or the budget."
            )
    parts = [
        part for ingredient in mix.ingredients if ingredient.source.weight != 0 for part in ingredient.cached.parts
    ]
    targets = sum(part.n_targets for part in parts) / sum(len(part.span) for part in parts)
    core.say(
        f"rows      {'at most ' * bool(settings.time_limit_min)}{n_rows:,} of {settings.seq_len} tokens, "
        f"{sum(tokens) / (n_rows * settings.seq_len):.1%} full; {targets:.1%} of the tokens are targets\n"
        f"example   from {mix.heaviest[1].name}, with its targets between [[ and ]]:\n"
        f"  | {_marked_example(mix.heaviest[1], tokenizer)}"
    )


def _total(ingredient: Ingredient, unit: str) -> int:
    return sum(getattr(part, unit) for part in ingredient.packed)


def _marked_example(ingredient: Ingredient, tokenizer: core.Tokenizer) -> str:
    """Decoded from the cache, so that it shows what the model really gets."""
    document = next(part for part in ingredient.cached.parts if len(part.lengths)).document(0)
    text, seen = "", list[int]()
    is_target = [False, *document.mask()[1:]]
    for marked, group in groupby(zip(document.ids().tolist(), is_target, strict=True), key=lambda pair: pair[1]):
        before = len(tokenizer._backend.decode(seen, skip_special_tokens=False))
        seen += [number for number, _ in group]
        piece = tokenizer._backend.decode(seen, skip_special_tokens=False)[before:]
        piece = piece if len(piece) < 500 else f"{piece[:300]} ... {piece[-150:]}"
        text += f"[[{piece}]]" if marked else piece
    return text[:3000].replace("\n", "\n  | ")


def print_before_and_after(run: core.Run) -> None:
    history = {name: values for name, values in run.history().items() if name.startswith(("val_loss/", "probes/"))}
    width = max(map(len, history), default=0)
    core.say(f"{'':<{width}}    before     after")
    for name, values in history.items():
        core.say(f"{name:<{width}} {values[0]:>9.4f} {values[-1]:>9.4f}  ({values[-1] - values[0]:+.4f})")
