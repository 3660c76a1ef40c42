"""Pretraining's defaults: the model's size from the budget, and the step and the optimizer from the tokens it will see.

The rule's small end is fitted, by bench/scaling.py. Its large end is modded-nanogpt's tuned Muon at 124M, and then
nanochat's. Its terms for data that is repeated are in scarce_data.py. A flag comes first, then what a resumed run began
with, then the rule, and then the preset.
"""

import math
from functools import partial
from typing import NamedTuple

import core
from core import Settings, UserError
from loaders.variations import N_PIECES, halves_of_tokens
from runtime.devices import Device, bytes_available, count_ranks, expected_flops
from runtime.distributed import read_on_rank_0
from runtime.optim import OptimizerConfig
from runtime.plan import power_of_two_below
from runtime.resume import Resume
from runtime.settings import fill_in
from training import scarce_data
from training.planning import draft_plan, has_budget, planned_device
from training.scarce_data import Repeats


class Preset(NamedTuple):
    n_layer: int
    n_embd: int
    n_head: int
    n_kv_head: int
    d_ff: int
    seq_len: int
    vocab_size: int  # of a tokenizer trained here, on plenty of text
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

    def with_most_ids(self, most_ids: int) -> "Preset":
        return self._replace(vocab_size=min(self.vocab_size, most_ids))

    def tokens_per_s(self, settings: Settings) -> float:
        return expected_flops(planned_device(settings), self.n_embd, settings.dtype) / self.flops_per_token


PRESETS = {
    "1m": Preset(2, 128, 4, 2, 384, 256, 4096, 2**12, 2.8e-3, 2e7),
    "5m": Preset(4, 256, 4, 2, 768, 256, 4096, 2**12, 2e-3, 2e7),
    "30m": Preset(6, 512, 8, 2, 1536, 512, 12288, 2**17, 1.4e-3, 6e8),
    "100m": Preset(12, 768, 12, 3, 2048, 1024, 32000, 2**19, 1e-3, 2.5e9),
    "200m": Preset(16, 1024, 16, 4, 2816, 1024, 32000, 2**19, 8e-4, 5e9),
    "1b": Preset(20, 2048, 16, 4, 5632, 2048, 32000, 2**20, 5e-4, 2e10),
}
# These follow from the budget or the machine, so last.pt keeps them for a resumed run.
KEPT_DEFAULTS = (
    "size", "global_tokens", "lr", "weight_decay", "beta1", "beta2", "eval_tokens",
    "dropout", "bpe_dropout", "short_rows", "sampled_softmax", "early_decay",
)  # fmt: skip
_HOST_STEP_S = 0.02  # What the host needs to queue a step for a GPU
_SIZES = ("n_layer", "n_embd", "n_head", "n_kv_head", "d_ff")
SHAPE_SETTINGS = (*_SIZES, "qk_norm", "tie_embeddings", "rope_theta", "norm_eps")


def choose_preset(settings: Settings, data_tokens: float, resume: Resume) -> Preset:
    """Settles `size` and, for a new model, its shape. A shape that cannot be is refused before any text is read."""
    if settings.size == "auto":
        settings.size = resume.defaults.get("size") or _default_size(settings, data_tokens)
    preset = PRESETS[settings.size].with_most_ids(resume.defaults.get("most_ids") or scarce_data.most_ids(data_tokens))
    if settings.base:
        return preset
    if settings.yarn_factor:
        raise UserError("--yarn_factor stretches the context of a --base: for a new model, just give --seq_len.")
    width = settings.n_embd or preset.n_embd
    heads = settings.n_head or (preset.n_head if width % (2 * preset.n_head) == 0 else max(1, width // 64))
    heads_per_kv = max(n for n in range(1, preset.n_head // preset.n_kv_head + 1) if heads % n == 0)
    d_ff = 32 * math.ceil(preset.d_ff * width / preset.n_embd / 32)
    fill_in(settings, n_layer=preset.n_layer, n_embd=width, n_head=heads, n_kv_head=heads // heads_per_kv, d_ff=d_ff)
    fill_in(settings, seq_len=preset.seq_len, qk_norm=True, tie_embeddings=False, rope_theta=10000.0, norm_eps=1e-6)
    if not settings.model:
        core.ModelConfig.of(vars(settings) | {"vocab_size": 1})
    return preset


def _default_size(settings: Settings, data_tokens: float) -> str:
    if settings.base or settings.model or any(getattr(settings, name) for name in _SIZES):
        return _usual_size(planned_device(settings))  # It only fills in the rest.
    size = read_on_rank_0(partial(_best_size, settings, data_tokens))
    core.say(f"size      {size}, to suit the budget, the data and the machine; --size chooses another")
    return size


def _best_size(settings: Settings, data_tokens: float) -> str:
    """The largest size that gets 5 tokens a weight: the next smaller would get some 25, and end no lower.

    On scarce data, enough epochs also qualify it. It must fit the device, and not dwarf the data.
    """
    device = planned_device(settings)
    is_open_ended = not (settings.time_limit_min or (settings.tokens and device.type == "cuda"))
    most_weights = data_tokens * (scarce_data.MOST_WEIGHTS_PER_TOKEN if scarce_data.is_regularised(settings) else 2)
    best = "1m"
    for size in PRESETS:
        preset = PRESETS[size].with_most_ids(scarce_data.most_ids(data_tokens))
        enough_tokens = min(5 * preset.n_weights, scarce_data.EPOCHS_FOR_A_LARGER_SIZE * data_tokens)
        is_trained = _budget_tokens(settings, preset.tokens_per_s(settings), data_tokens) >= enough_tokens
        fits = 30 * preset.n_weights < bytes_available(device, settings.max_vram_gib)
        if is_trained and fits and preset.n_weights <= most_weights:
            best = size
        if is_open_ended and size == _usual_size(device):  # A larger one could take weeks.
            break
    return best


def _usual_size(device: Device) -> str:
    return "5m" if device.type == "cpu" else "100m"


def _budget_tokens(settings: Settings, tokens_per_s: float, epoch_tokens: float) -> float:
    """The tokens that a model of that speed will see, `max_steps` aside. Infinite if nothing else limits them."""
    by_clock = 60 * (settings.time_limit_min or math.inf) * tokens_per_s
    by_epochs = settings.epochs * epoch_tokens if settings.epochs else math.inf
    return min(settings.tokens or math.inf, by_epochs, by_clock)


def refuse_other_shape(settings: Settings, base: core.LanguageModel) -> None:
    shape = base.describe()
    for name in (*SHAPE_SETTINGS, "vocab_size"):
        if getattr(settings, name) not in (None, shape.get(name)):
            raise UserError(f"--{name} differs from that of --base, whose shape is fixed: leave it out.")


def fill_in_vocab_and_context(
    settings: Settings, preset: Preset, base: core.Pretrained | None, tokenizer: core.Tokenizer | None
) -> None:
    if base:
        fill_in(settings, vocab_size=base.model.vocab_size, seq_len=min(base.model.context, preset.seq_len))
    if tokenizer:
        fill_in(settings, vocab_size=64 * math.ceil(tokenizer.size / 64))  # GPUs like multiples of 64.
    fill_in(settings, vocab_size=32768)
    if tokenizer and tokenizer.size > settings.vocab_size:
        cause = f"the tokenizer has {tokenizer.size} ids and the model only {settings.vocab_size}"
        raise UserError(f"{cause}: check --tokenizer, or leave out --vocab_size.")


def fill_in_training(
    settings: Settings,
    preset: Preset,
    base: core.Pretrained | None,
    tokenizer: core.Tokenizer | None,
    unique_tokens: int,
    resume: Resume,
) -> tuple[Repeats, OptimizerConfig | None]:
    """Settles the budget, the step, dropout and the optimizer's settings. Returns the choices that are no settings."""
    known = vars(settings) | (base.model.describe() if base else {}) | {"seq_len": settings.seq_len}
    shape = preset._replace(**{name: known[name] for name in (*_SIZES, "seq_len", "vocab_size") if known.get(name)})
    unique_tokens = max(1, unique_tokens)
    epoch_tokens = unique_tokens * scarce_data.reads_per_epoch(settings)
    weights_per_token = shape.n_weights / unique_tokens
    repeats = scarce_data.repeats_of(settings, weights_per_token, resume)
    tokens_per_s = read_on_rank_0(partial(shape.tokens_per_s, settings))  # Machines may differ.
    _fill_in_budget(settings, shape.tokens, tokens_per_s, epoch_tokens, repeats)
    fill_in(settings, **{name: value for name, value in resume.defaults.items() if name in KEPT_DEFAULTS})

    tokens = _budget_tokens(settings, tokens_per_s, epoch_tokens)
    if tokens < math.inf:
        device = planned_device(settings)
        least_steps = _least_steps(settings, tokens / unique_tokens)
        fill_in(settings, global_tokens=_best_step(tokens, tokens_per_s, device, least_steps))
    else:  # The budget is a number of steps. A small corpus gets at least 250 of them in an epoch.
        fill_in(settings, global_tokens=min(preset.global_tokens, max(2048, power_of_two_below(unique_tokens / 250))))
    step = draft_plan(settings, None).global_tokens  # A batch_size of the user's may have changed it.
    if not settings.grad_accum_steps:
        settings.global_tokens = step
    fill_in(settings, eval_tokens=min(16 * preset.global_tokens, 16 * max(step, 2**12), 2**21))

    n_steps = min(tokens / step, settings.max_steps or math.inf)
    fill_in(settings, early_decay=not (settings.schedule == "constant" or settings.patience or settings.best_on))
    if scarce_data.is_regularised(settings):
        epochs = 1.0 if settings.allow_overlap else n_steps * step / unique_tokens  # It may overfit on purpose.
        rate = scarce_data.dropout_rate(epochs, weights_per_token)
        scarce_shrink = scarce_data.shrink_per_epoch(epochs, weights_per_token) * step / unique_tokens
        _fill_in_dropout(settings, rate, tokenizer)
        _fill_in_shortcuts(settings, shape, n_steps, step, is_scarce=rate > 0)
        return repeats, _scale_optimizer(settings, n_steps, step, shape.n_weights, scarce_shrink)
    fill_in(settings, dropout=0.0, bpe_dropout=0.0, short_rows=False, sampled_softmax=False)
    fill_in(settings, weight_decay=0.1, beta1=0.8, beta2=0.95)
    fill_in(settings, lr=1e-4 if settings.base else 6e-4 if settings.model else preset.lr)
    return repeats, None


def _fill_in_budget(
    settings: Settings, tokens: float, tokens_per_s: float, epoch_tokens: float, repeats: Repeats
) -> None:
    if not has_budget(settings):
        settings.tokens = int(tokens)
        settings.epochs = repeats.default_epochs
    elif repeats.timed_epochs and not (settings.tokens or settings.epochs or settings.max_steps):
        epochs_in_time = _budget_tokens(settings, tokens_per_s, epoch_tokens) / epoch_tokens
        if 4 * epochs_in_time > repeats.timed_epochs:  # The machine may be that much faster than its kind.
            settings.epochs = repeats.timed_epochs


def _least_steps(settings: Settings, epochs: float) -> float:
    """A GPU is left idle to get so many. On plentiful data, a run of fewer full steps is over in seconds anyway."""
    if epochs <= 4:
        return 250
    return min(2500, max(250, 60 * (settings.time_limit_min or math.inf) / (2 * _HOST_STEP_S)))


def _best_step(tokens: float, tokens_per_s: float, device: Device, least_steps: float = 250) -> int:
    """Runs do best on about 2,500 steps. Past 1.3B tokens, larger steps gain less, so their number grows too."""
    step = min(tokens / 2500, 2**19 * (tokens / 1.3e9) ** 0.383)
    if device.type != "cpu":
        filling = max(2**14 * count_ranks(device), _HOST_STEP_S * tokens_per_s)
        step = max(step, min(filling, tokens / least_steps))
    return max(power_of_two_below(step * 2**0.5), 1024 * count_ranks(device))


def _fill_in_dropout(settings: Settings, rate: float, tokenizer: core.Tokenizer | None) -> None:
    """BPE dropout does better than dropout, and costs nothing. But a teacher knows only the usual tokens."""
    can_split = rate > 0 and not settings.teacher and halves_of_tokens(tokenizer) is not None
    fill_in(settings, bpe_dropout=rate if can_split and not settings.dropout else 0.0)
    fill_in(settings, dropout=0.0 if settings.bpe_dropout else min(0.2, rate))


def _fill_in_shortcuts(settings: Settings, shape: Preset, n_steps: float, step: int, is_scarce: bool) -> None:
    """Each is on where it was measured to win."""
    if settings.teacher:
        fill_in(settings, short_rows=False, sampled_softmax=False)
    can_cut = settings.seq_len >= 256 and settings.seq_len % N_PIECES == 0
    fill_in(settings, short_rows=can_cut and step <= 16 * settings.seq_len)
    head_share = 6 * shape.vocab_size * shape.n_embd / shape.flops_per_token
    is_head_large = shape.vocab_size >= 1024 and head_share > 0.4
    is_short = n_steps * step <= 3 * shape.n_weights  # In a longer run, the bias costs what the speed gains.
    is_cpu_time_limited = bool(settings.time_limit_min) and planned_device(settings).type == "cpu"
    fill_in(settings, sampled_softmax=is_head_large and is_short and is_cpu_time_limited and not is_scarce)


def _scale_optimizer(
    settings: Settings, n_steps: float, step: int, n_weights: int, scarce_shrink: float
) -> OptimizerConfig:
    """Fills in Muon's and AdamW's settings for a new model of ours, and returns the rest."""
    by_step = partial(_between, step, 2**10, 2**19)  # It takes a value for steps of 1,024 tokens, and one for 524,288.
    by_length = partial(_between, n_steps, 2**7, 2**11)  # It takes one for runs of 128 steps, and one for 2,048.
    width_lr = 0.032 / settings.n_embd**0.5  # At 4 times this, Muon's update has a spectral norm of 0.025 at any width.
    lr = width_lr * (3500 / max(3500, n_steps)) ** 0.25
    multiples = {
        "muon": by_step(4.7, 4.0),
        "embedding": by_step(0.3 if settings.prime is False else 0.07, 0.7) / width_lr,
        "head": by_length(1.8, 3.5),
        "norms": by_length(7.0, 1.25),
    }
    # Over a run, weights shrink by the root of the tokens for each (Bergsma et al., 2025, "Power Lines").
    horizon = max(1000, n_steps)  # A short try is often given a larger budget afterwards.
    plentiful_shrink = (horizon * step / n_weights) ** 0.5 / horizon
    shrink_per_step = by_step(0.25, 1.1) * max(plentiful_shrink, scarce_shrink)
    shrink_per_step = min(shrink_per_step, 0.03)  # An epoch of a tiny text is only a few steps.
    fill_in(settings, lr=lr, weight_decay=shrink_per_step / lr, warmup_steps=0)
    fill_in(settings, beta1=by_step(0.3, 0.8), beta2=by_step(0.99, 0.95))
    return OptimizerConfig(multiples, by_length(0.85, 0.95), quick_newton_schulz=step < 2**15, normuon=True)


def _between(x: float, low: float, high: float, at_low: float, at_high: float) -> float:
    """A power law from one point to the other, and flat beyond them."""
    if x >= high:
        return at_high
    return at_low * (at_high / at_low) ** math.log(max(x, low) / low, high / low)
