"""Tunes a model to prefer chosen answers to rejected ones, by direct preference optimization (Rafailov et al., 2023).

python dpo.py --base=out/sft/best.pt --data=pairs.jsonl
python sample.py --ckpt out/dpo/best.pt --chat
"""

from typing import Any, Literal

import torch.nn.functional as F

try:
    import core
    from core import Count, Positive, Settings, Share, UpToOne
    from evals.pairs import Reference, answer_log_probs, pairs_workload
    from evals.training import EvalTasks
    from interop.lora_run import link_base, make_best_whole
    from interop.step_folders import plan_step_folders
    from loaders.cache import cache_dir_of
    from loaders.chat import ChatFormat
    from loaders.config import read_run_settings
    from loaders.examples import PairReading
    from loaders.mixing import Mix
    from loaders.plan import (
        budget_steps,
        fit_budget,
        fit_eval_every,
        fit_model,
        fit_seq_len,
        make_plan,
        needs_little,
        print_validation_changes,
    )
    from loaders.policy import Base
    from loaders.preview import short_questions
    from loaders.sources import listed_sources, weighted, with_flags
    from loaders.tokenizing import first_conversations
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: {error}. This recipe needs the stockpot repository around it, and its requirements.\n"
        "To copy just one file, make it in the repository: python -m tools.bundle dpo.py --out=train.py"
    ) from None

# These are the defaults. The code reads `settings.NAME`, which has the flags applied and each None resolved.
# In and out
config: str = ""  # a TOML or JSON file of settings, or a run's settings.json; flags override it
data: str = ""  # rows with `chosen` and `rejected`: files, folders and Hub ids, with commas; or JSON
mix: str = ""  # weights by name, as in a=2,b=1; by default shares follow size
mix_by: Literal["tokens", "documents"] = "documents"  # what the weights count: documents (pairs) or tokens
prompt_field: str = ""  # the column of the prompt, if it has an unusual name
chat_template: str = ""  # a file with a Jinja template, or chatml, in place of the model's own
template_date: str = ""  # for a chat template that writes the date; by default the day on which the run began
val_data: str = ""  # validation pairs; by default each source's own validation files, or a slice held out of it
val_docs: Count = 256  # validation pairs for each source
eval_tasks: str = ""  # tasks of tools.evaluate to score at each evaluation: paths with commas, or JSON with options
best_on: str = ""  # the source or task that picks best.pt; by default the mean loss by the mix's weights
subset: str = ""  # of a Hub dataset, as in sample-10BT
split: str = ""  # the split to train on; by default train. Of files: a part of their paths, or all
val_split: str = ""  # the split to validate on
encoding: str = ""  # of text files; by default guessed for each file
allow_special: bool = False  # text that spells a special token becomes that token
skip_bad_rows: bool = False  # skip and count broken rows instead of stopping at the first
base: str = "out/sft/best.pt"  # also the reference: a checkpoint, a run's folder, a Hugging Face folder or a Hub id
tokenizer: str = ""  # needed only if the base carries none
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run
out: str = "out/dpo"  # the folder for best.pt, last.pt, log.csv and settings.json
cache_dir: str = ""  # where tokenized text and the reference's log-probabilities are kept; by default in `out`
resume_from: str = ""  # the folder of a run to continue, which is only read
overwrite: bool = False  # start afresh, replacing the run in `out`
dry_run: bool = False  # build the cache, print the plan and stop
plan_for: str = ""  # a dry run for cards that are elsewhere, as in 8xH100
# Loss
beta: Positive = 0.1  # the higher, the closer the model stays to the reference
length_normalize: bool = False  # compare log-probabilities per token, and not their sums; wants a beta of about 5
nll_weight: float = 0.0  # add this much of the chosen answer's cross-entropy, which keeps it likely
# Batch. Rows come in twos: the chosen sides of some pairs, and their rejected sides.
seq_len: Count | None = None  # tokens in a row and in the longest side of a pair; what the data needs, up to 2048
global_tokens: Count | None = None  # tokens per step over all devices; 131,072, or fewer for little data
batch_size: Count | None = None  # rows in a micro-batch on each device, an even number; by default what fits
grad_accum_steps: Count | None = None  # micro-batches per step; when given, it decides instead of global_tokens
# Budget: the first one reached ends the run. With none, 3 epochs (1 of much data), or what the machine can finish.
max_steps: Count | None = None  # optimizer steps
tokens: Count | None = None  # training tokens
epochs: Positive | None = None  # passes over the source with the largest share
time_limit_min: Positive | None = None  # minutes from the first forward pass to the last save
cooldown_steps: Count | None = None  # go on from `resume_from` for this many steps, while the rate falls to min_lr
# Optimizer
optimizer: Literal["muon", "adamw"] | None = None  # muon or adamw; by default the base's own, or else adamw
lr: Positive | None = None  # peak learning rate; 1e-3 up to width 256, then falls as 1/width^4 to 1e-6; more under LoRA
min_lr: float | None = None  # final learning rate; a tenth of lr under cosine, else 0
schedule: Literal["wsd", "cosine", "constant"] = "cosine"  # wsd, cosine or constant
decay_fraction: UpToOne = 0.7  # the share of the run over which wsd decays
warmup_steps: int | None = None  # 100, or a tenth of a short run
weight_decay: float = 0.0  # each step shrinks matrices by lr times this; norm weights never decay
beta1: Share = 0.9  # AdamW's decay rate for the first moment
beta2: Share = 0.95  # AdamW's decay rate for the second moment
grad_clip: float = 1.0  # clip the gradient norm to this; 0 for no clipping
# LoRA
lora_rank: int = 0  # freeze the base and train LoRA adapters of this rank, in far less memory; 0 tunes all weights
lora_alpha: Positive = 32.0  # the adapters are scaled by lora_alpha / lora_rank, so that one lr suits any rank
# Intervals, in steps. Every run begins and ends with an evaluation.
log_every: int = 10  # a row in log.csv
eval_tokens: int | None = None  # the most tokens of each source in a validation; 0 for all
keep_every: int = 0  # step_N.pt snapshots; 0 for none
keep_optimizer: bool = False  # snapshots also hold the optimizer, so that a cooldown can branch from them
eval_every: int | None = None  # validation; a tenth of the run
save_every: int | None = None  # last.pt; by default every 2 minutes, or as often as takes 2% of the time
sample_every: int = 1000  # print sample answers, also before step 1 and after each epoch if there are few; 0 for never
sample_prompts: list[str] = []  # what to ask, separated by |; by default two prompts from the data
patience: int = 3  # stop after this many evaluations with no improvement, counted after warmup; 0 for never
# Hugging Face folders
export_hf: bool | None = None  # write step-NNNNNN/ and `latest` at each save; by default for a Hugging Face base
keep_last: int | None = None  # step folders to keep, 0 for all; all if save_every is given, else 3
rep_penalty: Positive = 1.1  # the repetition penalty in a step folder's generation config


def make_objective(beta: float, length_normalize: bool, nll_weight: float) -> core.Objective:
    def dpo_loss(model: core.LanguageModel, batch: core.Batch) -> core.Loss:
        log_probs, lengths = answer_log_probs(model, batch), batch.extras["lengths"]  # each (2, pairs): chosen first
        rewards = beta * (log_probs - batch.extras["reference"])
        chosen, rejected = rewards / lengths if length_normalize else rewards
        margin = chosen - rejected
        losses = -F.logsigmoid(margin) - nll_weight * log_probs[0] / lengths[0]
        is_right = (1 + margin.sign()) / 2  # a tie, as before step 1, counts as half
        metrics = {"accuracy": is_right, "margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
        return core.Loss(losses.sum(), count=len(losses), metrics={name: x.sum() for name, x in metrics.items()})

    return dpo_loss


def main(**overrides: Any) -> None:
    """Trains with the settings above. Keyword arguments override them for this call."""
    settings = read_run_settings(__name__, overrides)
    sources = with_flags(weighted(listed_sources(settings.data, streaming=False), settings.mix), settings)
    tasks = EvalTasks(settings, [source.name for source in sources])
    base = Base(settings)
    max_tokens = settings.seq_len or min(base.start.model.context, 2048)
    reading = PairReading(
        conversations_only=True,
        prompt_field=settings.prompt_field,
        train_on_prompt=False,
        max_tokens=max_tokens,
        skip_bad_rows=settings.skip_bad_rows,
        allow_special=settings.allow_special,
    )
    firsts = first_conversations(sources[0], reading, cache_dir_of(settings))
    settings.sample_prompts = settings.sample_prompts or short_questions(firsts)
    mix = Mix(sources, base.tokenizer, reading, settings, may_sample=needs_little(settings, base.start.model, sources))
    _fit_to_data(settings, base, mix, max_tokens)
    make_plan(settings, base.start.model, base.tokenizer, mix)
    workload = pairs_workload(base.start.model, settings.seq_len)
    if settings.dry_run:
        core.print_dry_run(base.start.model, settings, len(mix), workload)
        return

    loss_settings = (settings.beta, settings.length_normalize, settings.nll_weight)
    chat = ChatFormat(base.tokenizer, settings.allow_special)
    step_folders = plan_step_folders(settings, budget_steps(settings, mix))

    with core.Run(
        base.policy(), base.tokenizer, mix, settings,
        objective=make_objective(*loss_settings), workload=workload, background_saves=True, **step_folders,
    ) as run:  # fmt: skip
        link_base(run)  # under LoRA, saves hold only the adapter until `make_best_whole`
        run.checkpointer.validation_sets.add(repr(loss_settings))  # under others, val_loss is on another scale
        reference = Reference(run, base)

        def evaluate_and_sample() -> None:
            if run.step == 0 or run.due(settings.eval_every):
                run.record(reference.validate(mix) | tasks.score(run), tasks.best_by)
            if settings.sample_every and run.due(settings.sample_every):
                run.show_samples(settings.sample_prompts, 128, encode=chat.question_ids)

        if run.step == 0:
            evaluate_and_sample()
        for _step in run:
            run.train_step(reference.next_batches())
            evaluate_and_sample()
        make_best_whole(run)
        print_validation_changes(run, "val_loss")


def _fit_to_data(settings: Settings, base: Base, mix: Mix, max_tokens: int) -> None:
    settings.rows_per_group = mix.rows_per_group  # a pair's two rows stay in one micro-batch
    fit_seq_len(settings, mix, least=128, most=max_tokens)
    core.fill_in(settings, export_hf=base.start.is_hugging_face)
    fit_model(settings, base.start, settings.seq_len, base.default_lr, least_eval_tokens=2**14)  # some hundred pairs
    mix.pack()
    fit_budget(settings, base.start.model, mix, most_tokens=3e9, most_rows=2**17 // settings.seq_len)
    fit_eval_every(settings, budget_steps(settings, mix))


if __name__ == "__main__":
    core.run_script(main)
