"""Pretrains a language model on token files or raw text. The same command again resumes.

python pretrain.py --data=books/ --time_limit_min=30
torchrun --nproc_per_node 8 pretrain.py --data=fineweb/ --size=200m
pretrain.main(data="books/", max_steps=500)    # from a notebook
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch

try:
    import core
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: {error}. This recipe needs the stockpot repository around it, and its requirements.\n"
        "To copy just one file, make it in the repository: python -m tools.bundle pretrain.py --out=train.py"
    ) from None
from core import Count, Positive, Settings, Share, UpToOne, UserError
from runtime.settings import fill_in
from runtime.trainable import Workload
from training.base_model import load_base
from training.distillation import check_teacher, load_teacher, objective_for, teacher_workload
from training.eval_tasks import EvalTasks
from training.planning import cache_dir_of, has_budget, print_dry_run
from training.pretrain_data import choose_data, choose_sources, guess_tokens, is_mix, load_corpus, tokens_by_file_sizes
from training.pretrain_rows import make_rows, vary_rows
from training.priming import plan_priming, should_prime
from training.sampled_softmax import sampled_softmax_for
from training.scaling import (
    KEPT_DEFAULTS,
    SHAPE_SETTINGS,
    choose_preset,
    fill_in_training,
    fill_in_vocab_and_context,
    refuse_other_shape,
)
from training.scarce_data import explain_early_end

# These are the defaults. The code reads `settings.NAME`, which has the flags applied and each None resolved.

# Common
data: str = ""  # text, documents or token files: paths or Hub ids, or JSON; else looks in data/, here and /kaggle/input
base: str = ""  # start from these weights: a checkpoint, a run's folder, a Hugging Face folder or Hub id
out: str = "out"  # the folder for best.pt, last.pt, log.csv and settings.json
size: Literal["auto", "1m", "5m", "30m", "100m", "200m", "1b"] = "auto"  # 1m, 5m, 30m, 100m, 200m or 1b parameters
config: str = ""  # a TOML or JSON file of settings, or a run's settings.json; flags override it
overwrite: bool = False  # start afresh, replacing the run in `out`
dry_run: bool = False  # read the data, print the plan and stop
plan_for: str = ""  # a dry run for cards that are elsewhere, as in 8xH100

# Budget: the first one reached ends the run. With none, it is the size's tokens or as many epochs as help.
max_steps: Count | None = None  # optimizer steps
tokens: Count | None = None  # training tokens
epochs: Positive | None = None  # passes over the data
time_limit_min: Positive | None = None  # minutes from the first forward pass to the last save
cooldown_steps: Count | None = None  # continue `resume_from` for this many steps, while the rate falls to min_lr

# Batch
seq_len: Count | None = None  # tokens in a row
stride: Count | None = None  # tokens from one training row to the next; below seq_len, rows overlap
short_rows: bool | None = None  # cut most rows in four, from different places; on if a step has few rows
batch_size: Count | None = None  # rows in a micro-batch on each device; by default what fits
global_tokens: Count | None = None  # tokens per step over all devices; follows the budget
grad_accum_steps: Count | None = None  # micro-batches per step; when given, it decides instead of global_tokens

# Optimizer
optimizer: Literal["muon", "adamw"] = "muon"  # muon (with AdamW for what is not a hidden matrix) or adamw
lr: Positive | None = None  # peak learning rate, on AdamW's scale; by the width, 1e-4 with a base, 6e-4 with --model
min_lr: float | None = None  # final learning rate; 0, or a tenth of lr under cosine
schedule: Literal["wsd", "cosine", "constant"] = "wsd"  # wsd (warmup-stable-decay), cosine or constant
decay_fraction: UpToOne = 0.7  # the share of the run over which wsd decays
warmup_steps: int | None = None  # none for a new model under Muon; else a tenth of the steps, at most 100
weight_decay: float | None = None  # each step shrinks matrices by lr times this; by the rule, or 0.1 with a base
beta1: Share | None = None  # AdamW's decay rate for the first moment; 0.8, or less if a step has few tokens
beta2: Share | None = None  # AdamW's decay rate for the second moment; 0.95, or more if a step has few tokens
grad_clip: float = 1.0  # clip the gradient norm to this; 0 for no clipping
sampled_softmax: bool | None = None  # train on a quarter of the logits until the end; on where it saves a CPU time

# Against overfitting. Like weight_decay, these follow the epochs and the weights for each token of data.
bpe_dropout: Share | None = None  # the chance that a token is split in two, until the learning rate has all but fallen
dropout: Share | None = None  # on attention and both residual branches; the default where tokens cannot be split
early_decay: bool | None = None  # if validation gets clearly worse, go back to best.pt, decay and end; on by default

# Shape
n_layer: Count | None = None  # layers
n_head: Count | None = None  # attention heads
n_kv_head: Count | None = None  # key/value heads; follows n_head
n_embd: Count | None = None  # width
d_ff: Count | None = None  # feed-forward width; follows n_embd
vocab_size: Count | None = None  # of the tokenizer to train, or of token files that have none (32768)
qk_norm: bool | None = None  # normalise queries and keys, as in Qwen3; on by default, and off makes a Llama
tie_embeddings: bool | None = None  # share the embedding with the output matrix, which learns slower; off by default
rope_theta: Positive | None = None  # the base of the rotary angles (10000)
yarn_factor: Positive | None = None  # multiply the base's context by this, with YaRN
norm_eps: Positive | None = None  # RMSNorm's epsilon (1e-6)
prime: bool | None = None  # initialise from the data's bigram counts; on for a new model of ours, unless tied

# Reading the data
mix: str = ""  # weights of the sub-folders or listed paths, as in books=3,web=1; a source at 0 is only evaluated
token_dtype: Literal["auto", "uint16", "uint32", "int32"] = "auto"  # of token files that have no header
template_kwargs: str = ""  # variables for the chat template, as in '{"enable_thinking": false}'; the model keeps them
subset: str = ""  # of a Hub dataset, as in sample-10BT
split: str = ""  # the split to train on, by default train; for files, text that their paths contain, or all
encoding: str = ""  # of text files; by default guessed for each file
markup: bool = False  # take HTML and .txt files as they are, with their tags and separators, as for a model of code
allow_special: bool = False  # text that spells a special token becomes that token
dedup: bool = True  # train once on copies of a document, exact or near, in local sources; instruction rows all stay
skip_bad_rows: bool = False  # skip and count broken rows instead of stopping at the first
cache_dir: str = ""  # where tokenized text is kept; by default in `out`
demo: bool = False  # train on the source of Python's standard library, into out/demo

# Validation
val_data: str = ""  # validation files; by default those beside the data, or else a part held out of it
val_split: str = ""  # the split to validate on
allow_overlap: bool = False  # train on the validation data and the tasks too, as when overfitting on purpose
eval_tasks: str = ""  # tasks of tools.evaluate to score at each evaluation: paths with commas, or JSON with options
best_on: str = ""  # the source or task that picks best.pt; by default the mean loss by the mix's weights
eval_tokens: int | None = None  # tokens in each validation; 0 for the whole set
eval_every: int = 250  # steps between validations, which choose best.pt
patience: int = 0  # stop after this many evaluations with no improvement, counted after warmup; 0 for never

# Logs and saves. Intervals count steps, and every run ends with an evaluation and a save.
log_every: int = 10  # steps between lines of log.csv
sample_every: int = 1000  # print samples; 0 for never
sample_prompts: list[str] = [""]  # what the samples continue, separated by |
save_every: int | None = None  # steps between saves; by default every 2 minutes, or less often if they are slow
keep_every: int = 0  # step_N.pt snapshots; 0 for none
keep_optimizer: bool = False  # snapshots also hold the optimizer, so that a cooldown can branch from them
resume_from: str = ""  # a run's folder, or a step_N.pt, to continue from; it is only read

# The model
tokenizer: str = ""  # a file, folder or Hub id; by default the base's, that beside the token files, or a new one
model: str = ""  # a Python file whose get_model(config) builds a model of your own
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run

# Distillation
teacher: str = ""  # a larger model, named as `base` is, whose predictions are also learned; gives the tokenizer
teacher_weight: UpToOne = 1.0  # its share of the loss; the rest is the cross-entropy on the data
teacher_temperature: Positive = 1.0  # softens both distributions in the KL divergence

# Only for the GPU MODE hackathon
checkpoint_path: str = ""  # also write the final weights here; implies a model.py beside this script, and 10 minutes


def main(**overrides: Any) -> None:
    """Trains with the settings above. Keyword arguments override them for this call."""
    settings = _read_settings(overrides)
    choose_data(settings, is_out_given="out" in overrides)
    file_tokens = tokens_by_file_sizes(settings.data)  # It tells this run from others on Kaggle.
    resume = core.find_resume(settings, data_tokens=file_tokens)
    sources = choose_sources(settings, resume)
    if settings.checkpoint_path:
        fill_in(settings, time_limit_min=10.0)  # The hackathon's limit
    elif settings.demo and not has_budget(settings):
        settings.time_limit_min = 3.0

    # The model's size suits the data, and decides the size of the tokenizer that is trained on it.
    preset = choose_preset(settings, guess_tokens(sources, cache_dir_of(settings)), resume)
    base = load_base(settings, resume) if settings.base else None
    if base:
        refuse_other_shape(settings, base.model)
    teacher = load_teacher(settings)
    tasks = EvalTasks(settings, [source.name for source in sources] if is_mix(settings) else [])
    settings.best_on = tasks.best_on
    corpus, data_defaults = load_corpus(settings, sources, preset.vocab_size, base, teacher, resume, tasks)
    tokenizer = corpus.tokenizer
    if settings.eval_tasks and tokenizer is None:
        raise UserError("--eval_tasks are text, and these token files have no tokenizer: give it as --tokenizer.")

    # The settings that are still None follow from the budget and the amount of data.
    fill_in_vocab_and_context(settings, preset, base, tokenizer)
    repeats, optimizer_config = fill_in_training(settings, preset, base, tokenizer, corpus.n_tokens, resume)
    kept_defaults = {name: getattr(settings, name) for name in KEPT_DEFAULTS}
    kept_defaults |= {"data_tokens": file_tokens, "most_ids": preset.vocab_size}
    kept_defaults |= data_defaults._asdict() | repeats._asdict()

    model = _build_model(settings, base)
    settings.prime = should_prime(settings, model)
    check_teacher(teacher, model, tokenizer, settings)
    rows, validation = make_rows(settings, corpus, model, resume, kept_defaults)
    train_rows, final_rows = vary_rows(settings, rows, tokenizer)
    sampled_softmax = sampled_softmax_for(settings, train_rows, model)
    objective = sampled_softmax or objective_for(teacher, settings)
    workload = Workload(trial_objective=None) if sampled_softmax else teacher_workload(teacher, settings)
    if settings.dry_run:
        print_dry_run(model, tokenizer, train_rows, settings, resume, workload)
        return
    prime_weights = None
    if settings.prime:
        prime_weights, optimizer_config = plan_priming(
            model, corpus, settings.seed, settings.global_tokens, optimizer_config
        )

    with core.Run(
        model, tokenizer, train_rows, settings, final_rows=final_rows,
        objective=objective, workload=workload, optimizer_config=optimizer_config,
        resume=resume, kept_defaults=kept_defaults, on_start=prime_weights,
    ) as run:  # fmt: skip
        if base and run.step == 0:  # The run's end then tells whether it has gained on its base.
            run.record(validation.score(run) | tasks.score(run), tasks.best_by)
        for _step in run:
            if sampled_softmax:
                sampled_softmax.follow(run)
            run.train_step()
            if run.due(settings.eval_every):
                run.record(validation.score(run) | tasks.score(run), tasks.best_by)
            if settings.sample_every and run.due(settings.sample_every):
                run.show_samples(settings.sample_prompts)
        explain_early_end(settings, run)
        if settings.checkpoint_path:
            run.save(settings.checkpoint_path)


def _build_model(settings: Settings, base: core.Pretrained | None) -> core.LanguageModel:
    torch.manual_seed(settings.seed)
    if base:
        model = base.model.for_training(settings.seq_len, settings.dropout)
    elif settings.model:
        model = core.load_user_model(settings.model, vars(settings))
    else:
        with torch.device("meta") if settings.dry_run else nullcontext():  # A dry run needs no weights.
            model = core.get_model(vars(settings))
    fill_in(settings, **{name: model.describe().get(name) for name in SHAPE_SETTINGS})
    return model


def _read_settings(overrides: dict[str, Any]) -> Settings:
    """The hackathon's command line says `data_dir`, and its `checkpoint_path` implies a model.py."""
    if "data_dir" in overrides:
        overrides["data"] = overrides.pop("data_dir")
    settings = core.read_settings(__name__, overrides)
    if not settings.checkpoint_path:
        return settings
    beside = Path("model.py") if __package__ else Path(sys.argv[0]).with_name("model.py")  # A package has no script.
    if not settings.model and beside.is_file():
        settings.model = str(beside)
    final = Path(settings.checkpoint_path).resolve()
    folder = next(parent for parent in final.parents if parent.exists())
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    is_runs_own = final in (Path(settings.out, name).resolve() for name in ("best.pt", "last.pt"))
    if final.is_dir() or is_runs_own or not is_writable:
        raise UserError(f"--checkpoint_path={final} is a folder, the run's own file, or not writable: give another.")
    return settings


if __name__ == "__main__":
    core.run_script(main)
