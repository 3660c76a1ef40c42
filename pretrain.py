"""Pretrains a language model on token files or raw text. The same command again resumes.

python pretrain.py --data=books/ --time_limit_min=30
torchrun --nproc_per_node 8 pretrain.py --data=fineweb/ --size=200m
pretrain.main(data="books/", max_steps=500)    # from a notebook
"""

import filecmp
import importlib.util
import math
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from json import dumps, loads
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

try:
    import core
    from core import Count, Positive, Settings, Share, Span, UpToOne, UserError, fill_in
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: {error}. This recipe needs core.py beside it.\n"
        "To copy just one file, make it in the repository: python -m tools.bundle pretrain.py --out=train.py"
    ) from None

# These are the defaults. The code reads `settings.NAME`, which has the flags applied and each None resolved.
# In and out
config: str = ""  # a TOML or JSON file of settings, or a run's settings.json; flags override it
data: str = ""  # token files or text: a file, folder, glob or Hub id; else looks in data/, here and /kaggle/input
val_data: str = ""  # validation files; by default those beside the data, or else a part held out of it
eval_tasks: str = ""  # tasks of tools.evaluate to score at each evaluation: paths with commas, or JSON with options
best_on: str = ""  # the one of those tasks whose score picks best.pt; by default the validation loss does
tokenizer: str = ""  # a file, folder or Hub id; by default the base's, that beside the token files, or a new one
token_dtype: Literal["auto", "uint16", "uint32", "int32"] = "auto"  # of token files that have no header
subset: str = ""  # of a Hub dataset, as in sample-10BT
split: str = ""  # the split to train on; by default train. Of files: a part of their paths, or all
val_split: str = ""  # the split to validate on
encoding: str = ""  # of text files; by default guessed for each file
allow_special: bool = False  # text that spells a special token becomes that token
skip_bad_rows: bool = False  # skip and count broken rows of text instead of stopping at the first
demo: bool = False  # train on the source of Python's standard library, into out/demo
base: str = ""  # start from these weights: a checkpoint, a run's folder, a Hugging Face folder or Hub id
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run
model: str = ""  # a Python file whose get_model(config) builds a model of your own
out: str = "out"  # the folder for best.pt, last.pt, log.csv and settings.json
cache_dir: str = ""  # where tokenized text is kept; by default in `out`
resume_from: str = ""  # the folder of a run to continue, which is only read
overwrite: bool = False  # start afresh, replacing the run in `out`
dry_run: bool = False  # tokenize, print the plan and stop
plan_for: str = ""  # a dry run for cards that are elsewhere, as in 8xH100
checkpoint_path: str = ""  # also write the final weights here; implies a model.py beside this script, and 10 minutes
# Shape
size: Literal["auto", "1m", "5m", "30m", "100m", "200m", "1b"] = "auto"  # 1m, 5m, 30m, 100m, 200m or 1b; by the budget
n_layer: Count | None = None  # layers
n_head: Count | None = None  # attention heads
n_kv_head: Count | None = None  # key/value heads; follows n_head
n_embd: Count | None = None  # width
d_ff: Count | None = None  # feed-forward width; follows n_embd
vocab_size: Count | None = None  # of the tokenizer to train, or of token files that have none (32768)
qk_norm: bool | None = None  # normalise queries and keys (on): the model is a Qwen3 with it, and a Llama without
tie_embeddings: bool | None = None  # share the embedding with the output matrix (off): smaller, but learns slower
rope_theta: Positive | None = None  # the base of the rotary angles (10000)
yarn_factor: Positive | None = None  # multiply the base's context by this, with YaRN
norm_eps: Positive | None = None  # RMSNorm's epsilon (1e-6)
dropout: Share = 0.0  # on attention and both residual branches; can help over many epochs
prime: bool | None = None  # start from the data's counts of token pairs; on for a new model of ours, unless tied
# Batch
seq_len: Count | None = None  # tokens in a row
stride: Count | None = None  # tokens from one training row to the next; below seq_len, rows overlap
batch_size: Count | None = None  # rows in a micro-batch on each device; by default what fits
global_tokens: Count | None = None  # tokens per step over all devices; follows the budget
grad_accum_steps: Count | None = None  # micro-batches per step; when given, it decides instead of global_tokens
# Budget: the first one reached ends the run. With none, it is the size's tokens or 4 epochs.
max_steps: Count | None = None  # optimizer steps
tokens: Count | None = None  # training tokens
epochs: Positive | None = None  # passes over the data
time_limit_min: Positive | None = None  # minutes from the first forward pass to the last save
cooldown_steps: Count | None = None  # go on from `resume_from` for this many steps, while the rate falls to min_lr
# Optimizer
optimizer: Literal["muon", "adamw"] = "muon"  # muon (with AdamW for what is not a hidden matrix) or adamw
lr: Positive | None = None  # peak learning rate, on AdamW's scale; by the width, 1e-4 with a base, 6e-4 with --model
min_lr: float | None = None  # final learning rate; 0, or a tenth of lr under cosine
schedule: Literal["wsd", "cosine", "constant"] = "wsd"  # wsd (flat, then a linear decay), cosine or constant
decay_fraction: UpToOne = 0.7  # the share of the run over which wsd decays
warmup_steps: int | None = None  # none for a new model under Muon; else a tenth of the steps, at most 100
weight_decay: float | None = None  # each step shrinks matrices by lr times this; by the budget, or 0.1 with a base
beta1: Share | None = None  # AdamW's decay rate for the first moment; 0.8, or less in small steps
beta2: Share | None = None  # AdamW's decay rate for the second moment; 0.95, or more in small steps
grad_clip: float = 1.0  # clip the gradient norm to this; 0 for no clipping
# Distillation
teacher: str = ""  # a larger model, named as `base` is, whose predictions are also learned; gives the tokenizer
teacher_weight: UpToOne = 1.0  # its share of the loss; the rest is the cross-entropy on the data
teacher_temperature: Positive = 1.0  # softens both distributions in the KL divergence
# Intervals, in steps. Every run ends with an evaluation and a save.
log_every: int = 10  # a row in log.csv
eval_every: int = 250  # validation, which chooses best.pt
eval_tokens: int | None = None  # tokens in each validation; 0 for the whole set
save_every: int | None = None  # last.pt; by default every 2 minutes, or as often as takes 2% of the time
keep_every: int = 0  # step_N.pt snapshots; 0 for none
keep_optimizer: bool = False  # snapshots also hold the optimizer, so that a cooldown can branch from them
sample_every: int = 1000  # print samples; 0 for never
sample_prompts: list[str] = [""]  # what the samples continue, separated by |
patience: int = 0  # stop after this many evaluations with no improvement, counted after warmup; 0 for never


def main(**overrides: Any) -> None:
    """Trains with the settings above. Keyword arguments override them for this call."""
    settings = _read_settings({"data" if name == "data_dir" else name: value for name, value in overrides.items()})
    if settings.checkpoint_path:
        _apply_checkpoint_path(settings)
    if settings.demo and settings.out == "out" and "out" not in overrides:
        settings.out = "out/demo"
    # The data, and a model size to suit it
    data_tokens = _locate_data(settings)
    earlier = _earlier_run(settings, data_tokens)
    preset = _choose_preset(settings, data_tokens, earlier)
    start = _load_base(settings) if settings.base else None
    teacher = _load_teacher(settings)
    corpus = _load_corpus(settings, preset, start, teacher, earlier)
    score_tasks, best_by = _read_eval_tasks(settings, corpus.tokenizer)
    # The settings that are still None. A resumed run keeps these choices.
    _fill_in_shape(settings, preset, start, corpus.tokenizer)
    optimizer_config = _fill_in_training(settings, preset, start, corpus.n_tokens, earlier)
    choices = {name: getattr(settings, name) for name in _KEPT} | {"data_tokens": data_tokens} | dict(corpus.choices)
    # The model and its rows
    with torch.device("meta") if settings.dry_run and not (start or settings.model) else nullcontext():
        model = _build_model(settings, start)
    objective, workload = _objective(settings, teacher, model, corpus.tokenizer)
    train_rows, val_rows = _cut_rows(settings, corpus, model)
    if settings.dry_run:
        core.print_dry_run(model, settings, len(train_rows), workload)
        return
    embedding_rms = 1.0 if optimizer_config else 3.0  # to suit the embedding's learning rate
    prime_if_new = partial(_prime, settings, model, corpus, embedding_rms)

    with core.Run(
        model, corpus.tokenizer, train_rows, settings, objective=objective, workload=workload, background_saves=True,
        on_start=prime_if_new, optimizer_config=optimizer_config, choices=choices,
    ) as run:  # fmt: skip
        for _step in run:
            run.train_step()
            if run.due(settings.eval_every):
                run.record(run.evaluate(val_rows) | score_tasks(run), best_by)
            if settings.sample_every and run.due(settings.sample_every):
                run.show_samples(settings.sample_prompts)
        if settings.checkpoint_path:
            run.save(settings.checkpoint_path)


# ======================================================================================================================
# The scaling rule: from the tokens that a run will see to its step and its optimizer
# ======================================================================================================================
# Its small end is fitted (bench/scaling.py). Its large end is modded-nanogpt's tuned Muon at 124M, and then nanochat's.


def _best_step(tokens: float, tokens_per_s: float, device: core.Device) -> int:
    """Runs do best on about 2,500 steps. Past 1.3B tokens, larger steps gain less, so their number grows too."""
    step = min(tokens / 2500, 2**19 * (tokens / 1.3e9) ** 0.383)
    if device.type != "cpu":
        # The host needs some 20 ms to queue a step.
        filling = max(2**14 * core.count_ranks(device), 0.02 * tokens_per_s)
        step = max(step, min(filling, tokens / 250))  # a run of fewer such steps is over in seconds anyway
    return max(core.power_of_two_below(step * 2**0.5), 1024 * core.count_ranks(device))


def _scale_optimizer(settings: Settings, n_steps: float, step: int, n_weights: int) -> core.OptimizerConfig:
    """Fills in Muon's and AdamW's settings for a new model of ours, and returns the rest."""
    by_step = partial(_between, step, 2**10, 2**19)  # a value for steps of 1,024 tokens, and one for 524,288
    by_length = partial(_between, n_steps, 2**7, 2**11)  # one for runs of 128 steps, and one for 2,048
    width_lr = 0.032 / settings.n_embd**0.5  # at 4 times this, Muon's update has a spectral norm of 0.025 at any width
    lr = width_lr * (3500 / max(3500, n_steps)) ** 0.25
    multiples = {
        "muon": by_step(4.7, 4.0),
        "embedding": by_step(0.3 if settings.prime is False else 0.07, 0.7) / width_lr,
        "head": by_length(1.8, 3.5),
        "norms": by_length(7.0, 1.25),
    }
    # Over a run, weights shrink by the root of the tokens for each (Bergsma et al., 2025, "Power Lines").
    horizon = max(1000, n_steps)  # a short try is often given a larger budget afterwards
    shrink_per_step = by_step(0.25, 1.1) * (horizon * step / n_weights) ** 0.5 / horizon
    fill_in(settings, lr=lr, weight_decay=shrink_per_step / lr, beta1=by_step(0.3, 0.8), beta2=by_step(0.99, 0.95))
    return core.OptimizerConfig(multiples, by_length(0.85, 0.95), quick_newton_schulz=step < 2**15, normuon=True)


def _between(x: float, low: float, high: float, at_low: float, at_high: float) -> float:
    """A power law from one point to the other, and flat beyond them."""
    if x >= high:
        return at_high
    return at_low * (at_high / at_low) ** math.log(max(x, low) / low, high / low)


def _budget_tokens(settings: Settings, shape: "_Preset", epoch_tokens: float) -> float:
    """How many a model of that shape will see, `max_steps` aside. Infinite if nothing else limits them."""
    by_clock = 60 * (settings.time_limit_min or math.inf) * shape.tokens_per_s(core.planned_device(settings))
    return min(settings.tokens or math.inf, settings.epochs * epoch_tokens if settings.epochs else math.inf, by_clock)


def _best_size(settings: Settings, data_tokens: float) -> str:
    """The largest that gets 5 tokens a weight: the next smaller would get some 25, and end no lower. It must also fit
    the device, and have at most two weights for each token of data.
    """
    device, best = core.planned_device(settings), "1m"
    is_open_ended = not (settings.time_limit_min or (settings.tokens and device.type == "cuda"))
    for size, preset in _PRESETS.items():
        is_trained = _budget_tokens(settings, preset, data_tokens) >= 5 * preset.n_weights
        fits = 30 * preset.n_weights < core.bytes_available(device, settings.max_vram_gib)
        if is_trained and fits and preset.n_weights <= 2 * data_tokens:
            best = size
        if is_open_ended and size == _usual_size(device):  # a larger one could take weeks
            break
    return best


def _usual_size(device: core.Device) -> str:
    return "5m" if device.type == "cpu" else "100m"


# ======================================================================================================================
# The model, and the settings that were left open
# ======================================================================================================================


class _Preset(NamedTuple):
    n_layer: int
    n_embd: int
    n_head: int
    n_kv_head: int
    d_ff: int
    seq_len: int
    vocab_size: int  # of a tokenizer trained here
    global_tokens: int  # where the budget is only a number of steps
    lr: float  # where the scaling rule does not apply
    tokens: float  # about 20 for each parameter; the 5m is for a CPU and stops sooner

    @property
    def n_weights(self) -> int:
        attention = 2 * self.n_embd * (1 + self.n_kv_head / self.n_head)
        return int(self.n_embd * (self.n_layer * (attention + 3 * self.d_ff) + 2 * self.vocab_size))

    @property
    def flops_per_token(self) -> int:
        """As `Transformer.flops_per_token`, before there is a model."""
        return 6 * (self.n_weights - self.vocab_size * self.n_embd) + 12 * self.n_layer * self.n_embd * self.seq_len

    def tokens_per_s(self, device: core.Device) -> float:
        return core.expected_flops(device, self.n_embd) / self.flops_per_token


_PRESETS = {
    "1m": _Preset(2, 128, 4, 2, 384, 256, 4096, 2**12, 2.8e-3, 2e7),
    "5m": _Preset(4, 256, 4, 2, 768, 256, 4096, 2**12, 2e-3, 2e7),
    "30m": _Preset(6, 512, 8, 2, 1536, 512, 12288, 2**17, 1.4e-3, 6e8),
    "100m": _Preset(12, 768, 12, 3, 2048, 1024, 32000, 2**19, 1e-3, 2.5e9),
    "200m": _Preset(16, 1024, 16, 4, 2816, 1024, 32000, 2**19, 8e-4, 5e9),
    "1b": _Preset(20, 2048, 16, 4, 5632, 2048, 32000, 2**20, 5e-4, 2e10),
}
_DEFAULT_EPOCHS = 4.0
# What follows from the budget or the machine. last.pt keeps these, and a resumed run takes them from there.
_KEPT = ("size", "global_tokens", "lr", "weight_decay", "beta1", "beta2", "eval_tokens")
_SIZES = ("n_layer", "n_embd", "n_head", "n_kv_head", "d_ff")
_SHAPE = (*_SIZES, "qk_norm", "tie_embeddings", "rope_theta", "norm_eps")


def _read_settings(flags: Mapping[str, Any]) -> Settings:
    try:
        from loaders.config import read_run_settings
    except ModuleNotFoundError:  # with only core.py beside this file, the flags are all there is
        settings = core.read_settings(__name__, flags)
        if lacking := [name for name in ("config", "cooldown_steps", "yarn_factor") if getattr(settings, name)]:
            raise UserError(
                f"--{lacking[0]} needs more than core.py: run this in the repository, or bundle it."
            ) from None
        return settings
    return read_run_settings(__name__, flags)


def _read_eval_tasks(settings: Settings, tokenizer: core.Tokenizer | None) -> tuple[Callable[[core.Run], Any], str]:
    """A function that scores them, and the metric that picks best.pt."""
    if not (settings.eval_tasks or settings.best_on):
        return lambda run: {}, "val_loss"
    if tokenizer is None:
        raise UserError("--eval_tasks are text, and these token files have no tokenizer: give it as --tokenizer.")
    with core.needs("--eval_tasks", "run this in the repository, or bundle it"):
        from evals.training import EvalTasks
    tasks = EvalTasks(settings)
    return tasks.score, tasks.best_by


def _earlier_run(settings: Settings, data_tokens: float) -> dict[str, Any] | None:
    """The shape and the `choices` of the run that is about to be resumed. `core.Run` says what is wrong with a save."""
    found = []
    with suppress(UserError):
        named = core.named_saves(settings) if core.rank() == 0 else []
        for path in named or (core.kaggle_saves(settings) if core.rank() == 0 else []):
            with suppress(UserError, KeyError):
                saved = core.read_checkpoint(path)
                earlier = saved["run"] | {"step": saved["step"], "choices": saved["resume"].get("choices", {})}
                if named or _may_be_this_run(earlier, settings, data_tokens):
                    found.append(earlier)
            if named and found:
                break
    return loads(core.text_of_rank_0(dumps(max(found, key=lambda earlier: earlier["step"], default=None))))


def _may_be_this_run(earlier: dict[str, Any], settings: Settings, data_tokens: float) -> bool:
    """As far as can be told before the data is read. Kaggle's inputs may hold other runs."""
    ours = {name: getattr(settings, name) for name in (*_SHAPE, "seq_len", "seed", "optimizer")}
    ours |= {"size": None if settings.size == "auto" else settings.size, "data_tokens": data_tokens}
    theirs = earlier | earlier["choices"]
    is_alike = all(value is None or theirs.get(name, value) == value for name, value in ours.items())
    return is_alike and bool(earlier["base"]) == bool(settings.base)


def _choose_size(settings: Settings, data_tokens: float, earlier: dict[str, Any] | None) -> str:
    usual = _usual_size(core.planned_device(settings))
    if earlier and "size" in earlier["choices"]:
        return earlier["choices"]["size"]
    if settings.base or settings.model or any(getattr(settings, name) for name in _SIZES):
        return usual  # it only fills in the rest
    if earlier:  # format 1 stored no choices
        by_shape = {(preset.n_layer, preset.n_embd): size for size, preset in _PRESETS.items()}
        return by_shape.get((earlier["n_layer"], earlier["n_embd"]), usual)
    size = core.text_of_rank_0(_best_size(settings, data_tokens))
    core.say(f"size      {size}, to suit the budget, the data and the machine; --size chooses another")
    return size


def _choose_preset(settings: Settings, data_tokens: float, earlier: dict[str, Any] | None) -> _Preset:
    if settings.size == "auto":
        settings.size = _choose_size(settings, data_tokens, earlier)
    preset = _PRESETS[settings.size]
    if not settings.base:
        if settings.yarn_factor:
            raise UserError("--yarn_factor stretches the context of a --base: for a new model, just give --seq_len.")
        width = settings.n_embd or preset.n_embd
        heads = settings.n_head or (preset.n_head if width % (2 * preset.n_head) == 0 else max(1, width // 64))
        sharing = max(n for n in range(1, preset.n_head // preset.n_kv_head + 1) if heads % n == 0)
        fill_in(settings, n_layer=preset.n_layer, n_embd=width, n_head=heads, n_kv_head=heads // sharing)
        fill_in(settings, d_ff=32 * math.ceil(preset.d_ff * width / preset.n_embd / 32), seq_len=preset.seq_len)
        fill_in(settings, qk_norm=True, tie_embeddings=False, rope_theta=10000.0, norm_eps=1e-6)
        if not settings.model:
            core.ModelConfig.of(vars(settings) | {"vocab_size": 1})  # refuses a bad shape before any text is read
    return preset


def _load_base(settings: Settings) -> core.Pretrained:
    try:
        from interop.load import load_model
    except ModuleNotFoundError:  # with only core.py beside this file, our own checkpoints still load
        start = core.load_checkpoint(settings.base, settings.model)
    else:
        start = load_model(settings.base, settings, training=True)
    config = start.model.describe()
    for name in (*_SHAPE, "vocab_size"):
        if getattr(settings, name) not in (None, config.get(name)):
            raise UserError(f"--{name} differs from that of --base, whose shape is fixed: leave it out.")
    return start


def _load_teacher(settings: Settings) -> core.Pretrained | None:
    if not settings.teacher:
        return None
    with core.needs("--teacher", "run this in the repository, or bundle it"):
        from interop.distillation import load_teacher
    return load_teacher(settings)


def _objective(
    settings: Settings, teacher: core.Pretrained | None, model: core.LanguageModel, tokenizer: core.Tokenizer | None
) -> tuple[core.Objective, core.Workload]:
    if teacher is None:
        return core.cross_entropy, core.Workload()
    from interop.distillation import check_teacher, distilling, teacher_workload

    check_teacher(teacher, model, tokenizer, settings)
    return distilling(teacher, settings), teacher_workload(teacher, settings)


def _fill_in_shape(
    settings: Settings, preset: _Preset, start: core.Pretrained | None, tokenizer: core.Tokenizer | None
) -> None:
    if start:
        fill_in(settings, vocab_size=start.model.vocab_size, seq_len=min(start.model.context, preset.seq_len))
    if tokenizer:
        fill_in(settings, vocab_size=64 * math.ceil(tokenizer.size / 64))  # GPUs like multiples of 64
    fill_in(settings, vocab_size=32768)
    if tokenizer and tokenizer.size > settings.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.size} ids and the model only {settings.vocab_size}: "
            "check --tokenizer, or leave out --vocab_size."
        )


def _build_model(settings: Settings, start: core.Pretrained | None) -> core.LanguageModel:
    torch.manual_seed(settings.seed)
    if start:
        model = start.model.for_training(settings.seq_len, settings.dropout)
    elif settings.model:
        model = core.load_user_model(settings.model, vars(settings))
    else:
        model = core.get_model(vars(settings))
    fill_in(settings, **{name: model.describe().get(name) for name in _SHAPE})
    can_prime = isinstance(model, core.Transformer) and not (start or model.config.tie_embeddings)
    fill_in(settings, prime=can_prime and not settings.model)
    if settings.prime and not can_prime:
        raise UserError("--prime needs a new model of ours with no --tie_embeddings: leave it out.")
    return model


def _prime(settings: Settings, model: Any, corpus: "_Corpus", embedding_rms: float) -> None:
    """Counts up to 4M training tokens, from the part that any budget reads, in long rows, which are quick to read."""
    if settings.prime:
        rows = corpus.windows(corpus.read(0)[0][0], model, seq_len=2**13, seed=settings.seed)
        core.prime_weights(model, core.read_rows(rows, range(min(len(rows), 2**9))), embedding_rms)


def _fill_in_training(
    settings: Settings,
    preset: _Preset,
    start: core.Pretrained | None,
    epoch_tokens: int,
    earlier: dict[str, Any] | None,
) -> core.OptimizerConfig | None:
    """A flag comes first, then what a resumed run began with, then the scaling rule, then the preset."""
    is_new_model, config = not settings.base and not settings.model, None
    known = vars(settings) | (start.model.describe() if start else {}) | {"seq_len": settings.seq_len}
    shape = preset._replace(**{name: known[name] for name in (*_SIZES, "seq_len", "vocab_size") if known.get(name)})
    preset_step = _preset_step(settings, preset, epoch_tokens)
    if not core.has_budget(settings):
        settings.tokens, settings.epochs = int(preset.tokens), _DEFAULT_EPOCHS
    tokens = _budget_tokens(settings, shape, epoch_tokens)
    if earlier:
        fill_in(settings, **{name: value for name, value in earlier["choices"].items() if name in _KEPT})
    follows_rule = not earlier or bool(earlier["choices"])
    if follows_rule and tokens < math.inf:
        device = core.planned_device(settings)
        fill_in(settings, global_tokens=_best_step(tokens, shape.tokens_per_s(device), device))
    fill_in(settings, global_tokens=preset_step)
    step = core.trial_plan(settings, None).global_tokens  # a batch_size of the user's may have changed it
    if not settings.grad_accum_steps:
        settings.global_tokens = step
    n_steps = min(tokens / step, settings.max_steps or math.inf)
    if follows_rule:
        fill_in(settings, eval_tokens=min(16 * preset.global_tokens, 16 * max(step, 2**12), 2**21))
        if is_new_model and settings.optimizer == "muon":
            config = _scale_optimizer(settings, n_steps, step, shape.n_weights)
    fill_in(settings, lr=preset.lr if is_new_model else 1e-4 if settings.base else 6e-4)
    fill_in(settings, weight_decay=0.1, beta1=0.8, beta2=0.95, eval_tokens=min(16 * preset.global_tokens, 2**21))
    if is_new_model and settings.optimizer == "muon":
        fill_in(settings, warmup_steps=0)
    if settings.time_limit_min and (epochs := n_steps * step / max(1, epoch_tokens)) > 5 * _DEFAULT_EPOCHS:
        core.warn(f"that time is enough to read the data some {epochs:.0f} times: give more data, or add --epochs=10.")
    return config


def _preset_step(settings: Settings, preset: _Preset, epoch_tokens: int) -> int:
    """Runs in format 1 resume with this, so it must not change. A small corpus gets at least 250 steps an epoch."""
    step = max(2048, core.power_of_two_below(epoch_tokens / 250))
    if settings.tokens and not settings.base and not settings.model:
        step = min(step, max(1024, core.power_of_two_below(settings.tokens / 250)))
    return min(preset.global_tokens, step)


# ======================================================================================================================
# Data. Token files are read here and not in loaders/, so that this file and core.py are enough to train on them.
# ======================================================================================================================


class _Corpus(NamedTuple):
    tokenizer: core.Tokenizer | None
    n_tokens: int
    # Given the tokens that the budget needs: the training spans of each part of the data, and the validation spans.
    read: Callable[[float], tuple[list[list[Span]], list[Span]]]
    origin: str = ""
    choices: Mapping[str, Any] = {}  # how it was read, for last.pt

    def windows(self, spans: list[Span], model: core.LanguageModel, **options: Any) -> core.Windows:
        return core.Windows.for_model(spans, model, self.tokenizer, origin=self.origin, **options)


def _is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy") and not path.stem.lower().endswith("_mask")


def _set_folder(path: Path) -> Path:
    """The folder of a token file's dataset: shards may lie one deeper, in a folder named for their split."""
    return path.parent.parent if core.split_of(path.parent / "-") else path.parent


def find_token_files(pattern: str) -> list[Path]:
    """The token files that a pattern names; none if they are only strays in a folder of text."""
    may_be_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", pattern) and not _is_token_file(Path(pattern))
    if may_be_hub_id and not Path(pattern).parent.exists():
        return []
    files = core.list_files(pattern)
    found = [path for path in files if _is_token_file(path)]
    texts = [path for path in files if path.suffix.lower() in (".txt", ".jsonl", ".csv", ".parquet")]
    n_found, n_text, n_all = (sum(path.stat().st_size for path in paths) for paths in (found, texts, files))
    has_tokenizer = any(path.stem == "tokenizer" for path in files)
    is_plausible = has_tokenizer or 4 * n_found >= n_text  # as the tokens of that text
    meant = any((is_plausible and path.parent == Path(pattern)) or core.split_of(path) for path in found)
    return found if meant or 2 * n_found >= n_all else []


def _find_data() -> str:
    """The first folder that holds token files, else data/ if it holds anything, else nothing."""
    in_data, on_kaggle = (core.list_files(str(p)) if p.is_dir() else [] for p in (Path("data"), core.KAGGLE_INPUT))
    for path in [*in_data, *sorted(Path().glob("*.*")), *on_kaggle]:
        if _is_token_file(path) and not re.search("model|args", path.stem):  # pytorch_model.bin, training_args.bin
            return f"*{path.suffix}" if path.parent == Path() else str(_set_folder(path))
    return "data" if in_data else ""


def _locate_data(settings: Settings) -> float:
    """Settles which data is meant. Its tokens are guessed from its bytes: the tokenizer depends on the model's size."""
    if settings.demo and settings.data:
        raise UserError("--demo brings its own data: leave out one of --demo and --data.")
    if not settings.data and not settings.demo:
        settings.data = _find_data()
        settings.demo = not settings.data
        if settings.demo:
            settings.out = core.text_of_rank_0(_folder_for_the_demo(settings))
            core.warn("NO DATA in data/, here or /kaggle/input. This is only a DEMO; give --data to train on yours.")
    if settings.demo:
        settings.data = str(Path(sysconfig.get_path("stdlib"), "*.py"))
        if settings.sample_prompts == [""]:
            settings.sample_prompts = ["def "]
        if not core.has_budget(settings):
            settings.time_limit_min = 3.0
    try:
        files = core.list_files(settings.data)
    except UserError:  # on the Hub, or a mistake that its reader explains
        return math.inf
    return sum(path.stat().st_size // (2 if _is_token_file(path) else 4) for path in files)


def _folder_for_the_demo(settings: Settings) -> str:
    """Where there is no data, the demo is the run, unless the default folder holds a real one."""
    out = Path(settings.out)
    if core.holds_demo(out):
        return settings.out
    if settings.out == "out":
        return "out/demo" if any(out.glob("*.pt")) else "out"
    if saves := core.named_saves(settings):
        raise UserError(f"{saves[0]} is a run to go on with, but its data is unknown: repeat its whole command.")
    return settings.out


def _load_corpus(
    settings: Settings, preset: _Preset, start: core.Pretrained | None, teacher: core.Pretrained | None, earlier: Any
) -> _Corpus:
    files = [] if settings.subset else find_token_files(settings.data)
    train_files, val_files = _split_token_files(files, settings) if files else ([], [])
    began_without = earlier and not earlier["tokenizer"] and not settings.tokenizer  # and so resumes only without
    tokenizer = None if began_without else _choose_tokenizer(settings.tokenizer, train_files + val_files)
    if start:
        start = start.with_tokenizer(tokenizer)
        tokenizer = start.tokenizer if files else start.required_tokenizer(settings.base)
    elif teacher and not tokenizer:
        tokenizer = teacher.tokenizer if files else teacher.required_tokenizer(settings.teacher)
        fill_in(settings, vocab_size=teacher.model.vocab_size)
    if files:
        train, val = ([open_tokens(path, settings.token_dtype) for path in paths] for paths in (train_files, val_files))
        if not val:
            train, val = core.hold_out(train)
        return _Corpus(tokenizer, sum(map(len, train + val)), lambda _: ([train], val))
    with core.needs("training on raw text", "run this in the repository, or make token files with tools.prepare"):
        from loaders.cache import cache_dir_of
        from loaders.corpus import TextCorpus
    text = TextCorpus(settings, tokenizer or settings.vocab_size or preset.vocab_size, cache_dir_of(settings))
    return _Corpus(text.tokenizer, text.n_tokens, text.read, text.cached.origin, text.choices)


def _choose_tokenizer(given: str, files: list[Path]) -> core.Tokenizer | None:
    if not given:
        return tokenizer_beside(files)
    refuse_mixed_tokenizers(files)
    tokenizer, own = _load_tokenizer(given), _tokenizer_in(path.parent for path in files)
    if own and _load_tokenizer(str(own)).vocabulary_digest != tokenizer.vocabulary_digest:
        core.warn(
            f"--tokenizer DIFFERS from {own}, which lies beside the token files: leave it out, unless it made them."
        )
    return tokenizer


def _load_tokenizer(name: str) -> core.Tokenizer:
    try:
        from interop.tokenizer_files import load_tokenizer
    except ModuleNotFoundError:
        return core.Tokenizer.from_file(Path(name))
    return load_tokenizer(name)


def _tokenizer_in(folders: Iterable[Path]) -> Path | None:
    beside = (folder / name for folder in folders for name in ("tokenizer.json", "tokenizer.model", "meta.pkl"))
    return next(filter(_is_tokenizer_file, beside), None)


def _is_tokenizer_file(path: Path) -> bool:
    """nanoGPT keeps its characters in meta.pkl, but its forks keep anything there, and reading it needs interop/."""
    with suppress(UserError):
        return path.is_file() and (path.suffix != ".pkl" or bool(_load_tokenizer(str(path))))
    return False


def refuse_mixed_tokenizers(files: list[Path]) -> None:
    """Under another tokenizer the same ids are other words."""
    shared = set.intersection(*({*path.parents} for path in files)) if files else set()
    beside = {p: _tokenizer_in([p.parent, *(f for f in p.parents if f not in shared), _set_folder(p)]) for p in files}
    found = list(dict.fromkeys(filter(None, beside.values())))
    for other in found[1:]:
        if filecmp.cmp(found[0], other, shallow=False):
            continue
        if len({_load_tokenizer(str(path)).vocabulary_digest for path in (found[0], other)}) > 1:
            raise UserError(
                f"the token files beside {found[0]} and {other} were made with different tokenizers: "
                f"make them again, all with tools.prepare --tokenizer={found[0]}."
            )
    if found and (unknown := [path for path in files if not beside[path]]):
        core.warn(f"no tokenizer lies beside {core.some_names(unknown)}: taken to be made with {found[0]}.")


def tokenizer_beside(files: list[Path]) -> core.Tokenizer | None:
    refuse_mixed_tokenizers(files)
    folders = [files[0].parent, _set_folder(files[0])] if files else []
    if files and core.splits_of([path.parent / "-" for path in files])[files[0].parent / "-"]:  # as in train/en/
        folders.append(_set_folder(files[0].parent))
    path = _tokenizer_in(folders)
    if path and importlib.util.find_spec("tokenizers"):
        core.say(f"tokenizer {path}")
        return _load_tokenizer(str(path))
    if path:
        core.warn(f"training without {path}, and so without samples: pip install 'tokenizers<1' to use it.")
    elif files and (meta := files[0].with_name("meta.pkl")).is_file():
        core.warn(f"{meta} is left unread: it is no vocabulary of characters, or interop/ or tokenizers is missing.")
    return None


def _split_token_files(files: list[Path], settings: Settings) -> tuple[list[Path], list[Path]]:
    """The training and validation files. The latter may also lie beside those that `data` names."""
    beside = sorted(filter(_is_token_file, {*files[0].parent.iterdir()} - {*files}))
    everywhere = core.splits_of(files + beside)
    splits = {path: everywhere[path] for path in files}
    is_uniform = not settings.split and len(files) == 1
    train = core.files_of_split(splits, "all" if is_uniform else settings.split or "train")
    if settings.val_data:
        given = core.splits_of([path for path in core.list_files(settings.val_data) if _is_token_file(path)])
        if not (val := core.files_of_split(given, settings.val_split or "val") or list(given)):
            raise UserError(f"--val_data={settings.val_data} holds no token files, as --data does: give .bin or .npy.")
    else:
        name = settings.val_split or "val"
        val = core.files_of_split(splits, name) or core.files_of_split(everywhere, name)
        if settings.val_split and not val:
            raise UserError(f"{settings.data} has no file named for the split {name!r}: check --val_split.")
        if not settings.val_split and (settings.split or is_uniform):
            val = [path for path in val if path not in train]
    val_paths = {path.resolve() for path in val}
    train = [path for path in train if path.resolve() not in val_paths]
    if not train:
        raise UserError(f"{settings.data} holds only validation or test files: check --data, or give --split=all.")
    copies = [path for path in train if any(filecmp.cmp(path, held, shallow=False) for held in val)]
    if copies == train:
        core.warn("the validation tokens are also trained on, so their loss will look better.")
    elif copies:
        core.warn(f"not trained on, as a copy of the validation tokens: {core.some_names(copies)}")
        train = [path for path in train if path not in copies]
    used = {path.resolve() for path in train + val}
    core.say_splits({"train": train, "validation": val}, [path for path in files if path.resolve() not in used])
    warn_of_other_files(settings.data, files)
    return train, val


def warn_of_other_files(pattern: str, token_files: list[Path]) -> None:
    """Such as text that was added after the token files were made."""
    own = re.compile(r"tokenizer.*|meta\.pkl|.*\.idx|.*_mask\.bin", re.I)
    if others := [path for path in core.list_files(pattern) if not (_is_token_file(path) or own.fullmatch(path.name))]:
        made = max(path.stat().st_mtime for path in token_files)
        names = core.some_names((f"{path} (NEWER)" if path.stat().st_mtime > made else path for path in others), 20)
        core.warn(f"the token files are taken, and these are unread: {names}. To read text, name just it as --data.")


def open_tokens(path: Path, given_dtype: str) -> Span:
    """A bare, llm.c, .npy or Megatron token file, with its mask if it has one."""
    n_bytes, index, mask = path.stat().st_size, _companion(path, ".idx"), _companion(path, "_mask.bin")
    if n_bytes == 0:
        raise UserError(f"{path} is empty: make it again, or remove it.")
    header, offset, promised = np.fromfile(path, "<i4", 3).tolist(), 0, None
    megatron = np.fromfile(index, "u1", 18).tobytes() if index else b""
    if path.suffix.lower() == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")
        except Exception:  # numpy's parser of the header has no class of its own for errors
            array = np.empty(0, float)  # type: ignore[assignment]
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise UserError(f"{path} is not a whole 1-D array of integers: save the ids as one.")
        width, offset = array.dtype.str, array.offset
    elif len(header) == 3 and header[:2] in ([20240520, 1], [20240801, 7]):
        width, offset, promised = "<u2" if header[1] == 1 else "<u4", 1024, header[2]
    elif megatron.startswith(b"MMIDIDX") and megatron[17:] in (b"\x04", b"\x08"):
        width = "<i4" if megatron[17] == 4 else "<u2"
    else:
        width = _bare_dtype(path, given_dtype)
    count, extra = divmod(n_bytes - offset, np.dtype(width).itemsize)
    if extra or promised not in (None, count):
        raise UserError(f"{path} is cut short, or does not hold {np.dtype(width)} ids: copy or make it again.")
    if mask and mask.stat().st_size != count:
        raise UserError(f"{mask} has {mask.stat().st_size} entries for {count} tokens: make the two again together.")
    return Span(path, width, 0, count, offset, mask, core.file_stamps([path, mask]))


def _companion(path: Path, ending: str) -> Path | None:
    spellings = (ending, ending.upper(), ending[:-3] + ending[-3:].upper())
    return next((other for spelling in spellings if (other := path.with_name(path.stem + spelling)).is_file()), None)


def _bare_dtype(path: Path, given: str) -> str:
    """Tells the width by content: in 32-bit ids every second 16-bit half is tiny, and in 16-bit ids it is not."""
    n_bytes, low, high = path.stat().st_size, 0, 0
    for offset in range(0, n_bytes - 3, 4 * (n_bytes // 64 + 1)):  # 16 places
        halves = np.fromfile(path, "<u2", 8192, offset=offset)
        low, high = max(low, halves[::2].max()), max(high, halves[1::2].max())
    surely_16, surely_32 = high >= 16, low > 0 and high == 0
    if given != "auto":
        is_contradicted = surely_32 if given == "uint16" else surely_16
        if is_contradicted:
            bits = 16 if surely_16 else 32
            raise UserError(f"{path} holds {bits}-bit ids, not {given}: correct --token_dtype, or leave it out.")
        return np.dtype(given).newbyteorder("<").str
    if surely_16:
        return "<u2"
    if surely_32 or low >= 256:
        return "<u4"
    raise UserError(f"cannot tell how wide the ids in {path} are: give --token_dtype=uint16 or uint32.")


def _cut_rows(settings: Settings, corpus: _Corpus, model: core.LanguageModel) -> tuple[core.Rows, core.Rows]:
    """The training and validation rows."""
    seq_len = settings.seq_len
    if settings.stride and settings.stride > seq_len:
        raise UserError(f"--stride={settings.stride} is above --seq_len={seq_len} and would skip tokens: lower it.")
    n_rows = core.planned_rows(settings, None, core.count_parameters(model), core.planned_device(settings).type)
    parts, val_spans = corpus.read(n_rows * seq_len / min(1, settings.epochs or 1))
    windows = partial(corpus.windows, model=model, seq_len=seq_len)
    train, val = [windows(spans, seed=settings.seed, stride=settings.stride) for spans in parts], windows(val_spans)
    n_tokens = sum(part.n_tokens for part in train)
    if n_tokens <= seq_len:
        raise UserError(
            f"{settings.data} has {n_tokens} training tokens, less than one row of {seq_len}: "
            "give more data, or lower --seq_len."
        )
    for side, rows in (("training", train[0]), ("validation", val)):
        if not rows.has_targets:
            raise UserError(f"the {side} data has no targets: it is empty, all padding, or its mask is all 0.")
    core.say(f"data      {settings.data}: {n_tokens:,} training and {val.n_tokens:,} validation tokens")
    _print_plan(settings, model, corpus.tokenizer, parts[0][0], sum(map(len, train)))
    if len(train) == 1:
        return train[0], val
    from loaders.packing import Chained  # only huge text comes in parts, and that needed loaders/ anyway

    return Chained(train), val


def _print_plan(
    settings: Settings, model: core.LanguageModel, tokenizer: core.Tokenizer | None, first: Span, epoch_rows: int
) -> None:
    core.TrainConfig.from_settings(settings)  # so that a dry run also finds a mistake in the settings
    n_rows = core.planned_rows(settings, epoch_rows, core.count_parameters(model), core.planned_device(settings).type)
    bound = "at most " if settings.time_limit_min else ""
    core.say(f"rows      {bound}{math.ceil(n_rows):,} of {settings.seq_len} tokens, from {epoch_rows:,} that were read")
    with suppress(ModuleNotFoundError):  # with only core.py beside this file, there is no example
        from loaders.preview import print_example

        if tokenizer:
            print_example(settings.data, first.cut(0, settings.seq_len), tokenizer)


# ======================================================================================================================
# The GPU MODE hackathon's command line
# ======================================================================================================================


def _apply_checkpoint_path(settings: Settings) -> None:
    """The judge's command line has no flags for a model or a time, so `checkpoint_path` implies them."""
    beside = Path("model.py") if __package__ else Path(sys.argv[0]).with_name("model.py")  # installed, it is no script
    final = Path(settings.checkpoint_path).resolve()
    settings.model = settings.model or (str(beside) if beside.is_file() else "")
    fill_in(settings, time_limit_min=10.0)
    folder = next(parent for parent in final.parents if parent.exists())
    is_runs_own = final in (Path(settings.out, name).resolve() for name in ("best.pt", "last.pt"))
    if final.is_dir() or is_runs_own or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"--checkpoint_path={final} is a folder, the run's own file, or not writable: give another.")


if __name__ == "__main__":
    core.run_script(main)
