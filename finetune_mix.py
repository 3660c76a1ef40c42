"""Fine-tunes on a weighted mix of datasets, from the Hub or from disk, in rounds.

torchrun --nproc_per_node 8 finetune_mix.py --base=out/best.pt --sources=mix.json
python finetune_mix.py --data=math.jsonl,code/ --mix=math=2,code=1
"""

import math
from pathlib import Path
from typing import Any, Literal

try:
    import core
    from core import Count, Positive, Settings, Share, UpToOne, UserError
    from evals.training import EvalTasks
    from interop.hub import read_json
    from interop.load import load_base
    from interop.lora_run import link_base, make_best_whole
    from interop.packed_attention import for_tuning
    from loaders.config import read_run_settings
    from loaders.mixing import Mix
    from loaders.plan import budget_steps, fit_budget, fit_model, make_plan, print_before_and_after
    from loaders.sources import Source, described_sources, listed_sources, weighted
    from loaders.tokenizing import Reading
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: {error}. This recipe needs the stockpot repository around it, and its requirements.\n"
        "To copy just one file, make it in the repository: python -m tools.bundle finetune_mix.py --out=train.py"
    ) from None

# Each source has a path. docs/data.md lists the other keys.
DEFAULT_MIX: list[dict[str, Any]] = [
    {
        "path": "HuggingFaceH4/CodeAlpaca_20K",
        "name": "CodeAlpaca",
        "weight": 0.45,
        "val_split": "test",
        "template": "### Instruction\n{prompt}\n\n### Response\n{completion}",
    },
    {
        "path": "open-r1/codeforces",
        "subset": "verifiable-prompts",
        "weight": 0.35,
        "where": {"language": "python"},
        "template": "### Competitive Programming Problem ({language})\n{title}\n\n{prompt}",
    },
    {"path": "wikimedia/wikipedia", "subset": "20231101.ar", "weight": 0.20, "streaming": True, "template": "{text}"},
]

# These are the defaults. The code reads `settings.NAME`, which has the flags applied and each None resolved.
# In and out
config: str = ""  # a TOML or JSON file of settings, or a run's settings.json; flags override it
sources: str = ""  # replaces the mix above: a JSON file with such a list, or the JSON itself
data: str = ""  # the short way to replace it: files, folders and Hub ids, with commas
mix: str = ""  # weights by name, as in a=2,b=1; a source at 0 is only evaluated
mix_by: Literal["tokens", "documents"] = "documents"  # what the weights count: tokens or documents
min_chars: int = 20  # drop a row whose text is shorter
max_chars: int = 6000  # cut a row's text at this length; 0 for no limit
train_on_prompt: bool = True  # for pairs and chats that have no template; false trains on their responses alone
val_data: str = ""  # validation data; by default each source's val_split, or documents held out of it
val_docs: Count = 256  # validation documents for each source
eval_tasks: str = ""  # tasks of tools.evaluate to score at each evaluation: paths with commas, or JSON with options
best_on: str = ""  # the source or task that picks best.pt; by default the mean loss by the mix's weights
subset: str = ""  # of a Hub dataset, as in sample-10BT
split: str = ""  # the split to train on; by default train. Of files: a part of their paths, or all
val_split: str = ""  # the split to validate on
encoding: str = ""  # of text files; by default guessed for each file
allow_special: bool = False  # text that spells a special token becomes that token
skip_bad_rows: bool = False  # skip and count broken rows instead of stopping at the first
base: str = "out/best.pt"  # a checkpoint, a run's folder, a Hugging Face folder or a Hub id
tokenizer: str = ""  # needed only if the base carries none
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run
out: str = "out/mix"  # the folder for best.pt, last.pt, log.csv and settings.json
cache_dir: str = ""  # where tokenized text is kept; by default in `out`
resume_from: str = ""  # the folder of a run to continue, which is only read
overwrite: bool = False  # start afresh, replacing the run in `out`
dry_run: bool = False  # build the cache, print the plan and stop
plan_for: str = ""  # a dry run for cards that are elsewhere, as in 8xH100
# Batch
seq_len: Count | None = None  # tokens in a row; 1024 on a GPU, else 512, or the model's context if that is less
global_tokens: Count | None = None  # tokens per step over all devices; 24 rows, or fewer for little data
batch_size: Count | None = None  # rows in a micro-batch on each device; by default what fits
grad_accum_steps: Count | None = None  # micro-batches per step; when given, it decides instead of global_tokens
doc_mask: bool = True  # mask attention between the documents that are packed into a row
# Budget: the first one reached ends the run. With none, it is rounds x steps_per_round, under one schedule.
rounds: Count | None = None  # 10; each ends with an evaluation and model_round_NN.pt
steps_per_round: Count | None = None  # 2000, or fewer for little data, a small machine or another budget
max_steps: Count | None = None  # optimizer steps
tokens: Count | None = None  # training tokens
epochs: Positive | None = None  # passes over the source with the largest share
time_limit_min: Positive | None = None  # minutes from the first forward pass to the last save
cooldown_steps: Count | None = None  # go on from `resume_from` for this many steps, while the rate falls to min_lr
# Optimizer
optimizer: Literal["muon", "adamw"] | None = None  # muon or adamw; by default the base's own, or else adamw
lr: Positive | None = None  # peak learning rate; 5e-5, or 5e-4 under LoRA
min_lr: float | None = None  # final learning rate; a tenth of lr under cosine, else 0
schedule: Literal["wsd", "cosine", "constant"] = "cosine"  # wsd, cosine or constant
decay_fraction: UpToOne = 0.7  # the share of the run over which wsd decays
warmup_steps: int | None = None  # 200, or a tenth of a short run
weight_decay: float = 0.1  # each step shrinks matrices by lr times this; norm weights never decay
beta1: Share = 0.9  # AdamW's decay rate for the first moment
beta2: Share = 0.95  # AdamW's decay rate for the second moment
grad_clip: float = 1.0  # clip the gradient norm to this; 0 for no clipping
# LoRA
lora_rank: int = 0  # freeze the base and train LoRA adapters of this rank, in far less memory; 0 tunes all weights
lora_alpha: Positive = 32.0  # the adapters are scaled by lora_alpha / lora_rank, so that one lr suits any rank
# A longer context
rope_theta: Positive | None = None  # the base of the rotary angles; by default the model's own
yarn_factor: Positive | None = None  # multiply the base's context by this, with YaRN
# Intervals, in steps. Every run begins and ends with an evaluation.
log_every: int = 10  # a row in log.csv
eval_tokens: int | None = None  # the most tokens of each source in a validation; 0 for all
keep_every: int = 0  # step_N.pt snapshots; 0 for none
keep_optimizer: bool = False  # snapshots also hold the optimizer, so that a cooldown can branch from them
eval_every: int = 250  # validation, which chooses best.pt
save_every: int | None = 500  # last.pt; auto saves on a timer
sample_every: int = 0  # print samples; 0 for never
sample_prompts: list[str] = [""]  # what the samples continue, separated by |
patience: int = 0  # stop after this many evaluations with no improvement, counted after warmup; 0 for never


def main(**overrides: Any) -> None:
    """Trains with the settings above. Keyword arguments override them for this call."""
    settings = read_run_settings(__name__, overrides)
    sources = weighted(_chosen_sources(settings), settings.mix)
    tasks = EvalTasks(settings, [source.name for source in sources])
    start, tokenizer = load_base(settings)
    fit_model(settings, start, gpu_seq_len=1024, lr=5e-5)
    reading = Reading(
        train_on_prompt=settings.train_on_prompt,
        min_chars=settings.min_chars,
        max_chars=settings.max_chars,
        skip_bad_rows=settings.skip_bad_rows,
        allow_special=settings.allow_special,
    )
    mix = Mix(sources, tokenizer, reading, settings)
    mix.pack()
    _fit_rounds(settings, start.model, mix)
    make_plan(settings, start.model, tokenizer, mix)
    core.say(f"rounds    of {settings.steps_per_round:,} steps")
    if settings.dry_run:
        core.print_dry_run(start.model, settings, len(mix))
        return

    model = for_tuning(start.model, settings)
    snapshots = 0 if settings.lora_rank else settings.rounds or 10  # LoRA's take next to no room

    def evaluate(run: core.Run) -> None:
        run.record(mix.evaluate(run) | tasks.score(run), tasks.best_by)

    with core.Run(model, tokenizer, mix, settings, snapshots=snapshots, background_saves=True) as run:
        link_base(run)  # under LoRA, saves hold only the adapter until `make_best_whole`
        if run.step == 0:
            evaluate(run)
        for step in run:
            run.train_step()
            round_ends = step % settings.steps_per_round == 0 or run.is_over
            if round_ends or run.due(settings.eval_every):
                evaluate(run)
            if settings.sample_every and run.due(settings.sample_every):
                run.show_samples(settings.sample_prompts)
            if round_ends:
                number = math.ceil(step / settings.steps_per_round)
                run.checkpointer.save(Path(settings.out, f"model_round_{number:02}.pt"))
        make_best_whole(run)
        print_before_and_after(run, mix)


def _chosen_sources(settings: Settings) -> list[Source]:
    if settings.sources and settings.data:
        raise UserError("--sources and --data are both given: leave out one.")
    if settings.sources:
        return described_sources(settings.sources, streaming=True)
    if settings.data:
        return listed_sources(settings.data)
    chosen = described_sources(DEFAULT_MIX)
    if not settings.mix and not settings.val_data:
        settings.best_on = settings.best_on or chosen[0].name
    return chosen


def _fit_rounds(settings: Settings, model: core.LanguageModel, mix: Mix) -> None:
    if not settings.overwrite:  # a resumed run keeps its round length, or it would overwrite earlier rounds' files
        for folder in filter(None, (settings.out, settings.resume_from)):
            if any(Path(folder, name).is_file() for name in ("last.pt", "previous.pt")):
                core.fill_in(settings, steps_per_round=read_json(Path(folder, "settings.json")).get("steps_per_round"))
    by_rounds = not core.has_budget(settings)
    fit_budget(settings, model, mix, most_tokens=10 * 2000 * 24 * settings.seq_len, most_rows=24)
    # With no other budget, a round is a tenth of the default run, so more rounds make a longer run.
    n_rounds = settings.rounds if settings.rounds and not by_rounds else 10
    steps = budget_steps(settings, mix)
    core.fill_in(settings, steps_per_round=2000 if math.isinf(steps) else math.ceil(steps / n_rounds))
    if by_rounds:
        settings.epochs = settings.tokens = None
        core.fill_in(settings, rounds=10)
    if settings.rounds:
        settings.max_steps = min(settings.rounds * settings.steps_per_round, settings.max_steps or math.inf)
    if not settings.time_limit_min:
        core.fill_in(settings, warmup_steps=int(min(200, budget_steps(settings, mix) / 10)))


if __name__ == "__main__":
    core.run_script(main)
