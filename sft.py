"""Tunes a model on instructions or conversations. The loss is on the responses and their stop tokens.

python sft.py --base=out/best.pt --data=chats.jsonl
python sample.py --ckpt out/sft/best.pt --chat
"""

from typing import Any, Literal

try:
    import core
    from core import Count, Positive, Settings, Share, Signed, UpToOne
    from evals.probes import read_probes, score_probes
    from evals.training import EvalTasks
    from interop.distillation import check_teacher, distilling, load_teacher, teacher_workload
    from interop.end_of_turn import teach_end_of_turn
    from interop.load import check_size, load_base
    from interop.lora_run import link_base, make_best_whole
    from interop.packed_attention import for_tuning
    from interop.step_folders import plan_step_folders
    from interop.vocabulary import welcome_tokens
    from loaders.cache import cache_dir_of
    from loaders.chat import ChatFormat
    from loaders.config import read_run_settings
    from loaders.formats import takes_up_chatml, with_format, with_template
    from loaders.mixing import Mix
    from loaders.plan import (
        budget_steps,
        fit_budget,
        fit_eval_every,
        fit_model,
        fit_seq_len,
        make_plan,
        narrowness,
        needs_little,
        print_before_and_after,
    )
    from loaders.preview import short_questions
    from loaders.sources import Source, listed_sources, weighted, with_flags
    from loaders.spellings import respell, unpad_budget
    from loaders.tokenizing import Reading, first_conversations
except ModuleNotFoundError as error:
    raise SystemExit(
        f"error: {error}. This recipe needs the stockpot repository around it, and its requirements.\n"
        "To copy just one file, make it in the repository: python -m tools.bundle sft.py --out=train.py"
    ) from None

# These are the defaults. The code reads `settings.NAME`, which has the flags applied and each None resolved.
# In and out
config: str = ""  # a TOML or JSON file of settings, or a run's settings.json; flags override it
data: str = ""  # pairs, Alpaca, messages or ShareGPT: files, folders and Hub ids, with commas; or JSON
mix: str = ""  # weights by name, as in a=2,b=1; by default shares follow size
mix_by: Literal["tokens", "documents"] = "documents"  # what the weights count: documents (examples) or tokens
prompt_field: str = ""  # the column of the prompt, if it has an unusual name
response_field: str = ""  # the column of the response, if it has an unusual name
format: Literal["auto", "plain", "chat"] = "auto"  # plain or chat; auto is plain for pairs on a model with no template
chat_template: str = ""  # a file with a Jinja template, or chatml, in place of the model's own
template_date: str = ""  # for a chat template that writes the date; by default the day on which the run began
train_on_prompt: bool = False  # put the loss on every token
val_data: str = ""  # validation examples; by default each source's own validation files, or a slice held out of it
val_docs: Count = 256  # validation examples for each source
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
out: str = "out/sft"  # the folder for best.pt, last.pt, log.csv and settings.json
cache_dir: str = ""  # where tokenized text is kept; by default in `out`
resume_from: str = ""  # the folder of a run to continue, which is only read
overwrite: bool = False  # start afresh, replacing the run in `out`
dry_run: bool = False  # build the cache, print the plan and stop
plan_for: str = ""  # a dry run for cards that are elsewhere, as in 8xH100
# Batch
seq_len: Count | None = None  # tokens in a row and in the longest example; what the data needs, up to 2048
global_tokens: Count | None = None  # tokens per step over all devices; 65,536, or fewer for little data
batch_size: Count | None = None  # rows in a micro-batch on each device; by default what fits
grad_accum_steps: Count | None = None  # micro-batches per step; when given, it decides instead of global_tokens
doc_mask: bool = True  # mask attention between the documents that are packed into a row
# Budget: the first one reached ends the run. With none, 3 epochs (1 of much data), or what the machine can finish.
max_steps: Count | None = None  # optimizer steps
tokens: Count | None = None  # training tokens
epochs: Positive | None = None  # passes over the source with the largest share
time_limit_min: Positive | None = None  # minutes from the first forward pass to the last save
cooldown_steps: Count | None = None  # go on from `resume_from` for this many steps, while the rate falls to min_lr
# Optimizer
optimizer: Literal["muon", "adamw"] | None = None  # muon or adamw; by default the base's own, or else adamw
lr: Positive | None = None  # peak learning rate; 2e-3 up to width 256, then falls as 1/width^2; more under LoRA
min_lr: float | None = None  # final learning rate; a tenth of lr under cosine, else 0
schedule: Literal["wsd", "cosine", "constant"] = "cosine"  # wsd, cosine or constant
decay_fraction: UpToOne = 0.7  # the share of the run over which wsd decays
warmup_steps: int | None = None  # 100, or a tenth of a short run
weight_decay: float = 0.1  # each step shrinks matrices by lr times this; norm weights never decay
beta1: Share = 0.9  # AdamW's decay rate for the first moment
beta2: Share = 0.95  # AdamW's decay rate for the second moment
grad_clip: float = 1.0  # clip the gradient norm to this; 0 for no clipping
# Distillation
teacher: str = ""  # a larger model with the same vocabulary, named as `base` is, whose predictions are also learned
teacher_weight: UpToOne = 0.5  # its share of the loss; the rest is the cross-entropy on the data
teacher_temperature: Positive = 1.0  # softens both distributions in the KL divergence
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
eval_every: int | None = None  # validation and probes; a tenth of the run
save_every: int | None = None  # last.pt; by default every 2 minutes, or as often as takes 2% of the time
sample_every: int = 1000  # print sample answers, also after each epoch if there are few; 0 for never
sample_prompts: list[str] = []  # what to ask, separated by |; by default two prompts from the data
patience: int = 3  # stop after this many evaluations with no improvement, counted after warmup; 0 for never
# Probes and Hugging Face folders
probes: str = ""  # a CSV of year,sentence,phrase and optionally weight, scored at each evaluation
epsilon: Signed = -11.51  # a probe is known if its log-probability is above this
cutoff_year: Count | None = None  # check that at least 70% of probes are known up to this year, at most 10% after
export_hf: bool | None = None  # write step-NNNNNN/ and `latest` at each save; by default for a Hugging Face base
keep_last: int | None = None  # step folders to keep, 0 for all; all if save_every is given, else 3
rep_penalty: Positive = 1.1  # the repetition penalty in a step folder's generation config
max_params: Count | None = None  # refuse a larger model; 2.2e9 for an SN38 base


def main(**overrides: Any) -> None:
    """Trains with the settings above. Keyword arguments override them for this call."""
    settings = read_run_settings(__name__, respell(overrides, "sft"))
    sources = with_flags(weighted(listed_sources(settings.data, streaming=False), settings.mix), settings)
    probes = read_probes(settings.probes)
    tasks = EvalTasks(settings, [source.name for source in sources])
    start, base_tokenizer = load_base(settings)
    check_size(start.model, settings.max_params)
    teacher = load_teacher(settings)
    max_tokens = settings.seq_len or min(start.model.context, 2048)
    reading = Reading(
        conversations_only=True,
        prompt_field=settings.prompt_field,
        response_field=settings.response_field,
        train_on_prompt=settings.train_on_prompt,
        max_tokens=max_tokens,
        skip_bad_rows=settings.skip_bad_rows,
        allow_special=settings.allow_special,
    )
    tokenizer = _choose_format(settings, base_tokenizer, sources, reading)
    mix = Mix(sources, tokenizer, reading, settings, may_sample=needs_little(settings, start.model, sources))
    _fit_to_data(settings, start, mix, max_tokens, is_mode_sft="mode" in overrides)
    check_teacher(teacher, start.model, tokenizer, settings)
    make_plan(settings, start.model, tokenizer, mix)
    workload = teacher_workload(teacher, settings)
    if settings.dry_run:
        core.print_dry_run(start.model, settings, len(mix), workload)
        return

    new_tokens = []
    if takes_up_chatml(base_tokenizer, tokenizer):
        new_tokens = welcome_tokens(start.model, base_tokenizer, tokenizer)
    model, chat = for_tuning(start.model, settings, new_tokens), ChatFormat(tokenizer, settings.allow_special)
    objective, step_folders = distilling(teacher, settings), plan_step_folders(settings, budget_steps(settings, mix))

    def evaluate(run: core.Run) -> None:
        run.record(mix.evaluate(run) | score_probes(run, probes, settings) | tasks.score(run), tasks.best_by)

    with core.Run(
        model, tokenizer, mix, settings, objective=objective, workload=workload, background_saves=True, **step_folders
    ) as run:
        link_base(run)  # under LoRA, saves hold only the adapter until `make_best_whole`
        teach_end_of_turn(run)
        if run.step == 0:
            evaluate(run)
        for _step in run:
            run.train_step()
            if run.due(settings.eval_every):
                evaluate(run)
            if settings.sample_every and run.due(settings.sample_every):
                run.show_samples(settings.sample_prompts, 128, encode=chat.question_ids)
        make_best_whole(run)
        print_before_and_after(run, mix)


def _choose_format(
    settings: Settings, tokenizer: core.Tokenizer, sources: list[Source], reading: Reading
) -> core.Tokenizer:
    """Chooses plain or chat from each source's first examples, which also give the default `sample_prompts`."""
    firsts = [e for source in sources for e in first_conversations(source, reading, cache_dir_of(settings))]
    template = settings.chat_template or ("the model's own template" if tokenizer.chat_template else "ChatML")
    if settings.chat_template and settings.format == "plain":
        raise core.UserError("--format=plain uses no --chat_template: leave out one.")
    if settings.chat_template:
        tokenizer = with_template(tokenizer, settings.chat_template)
    if settings.format == "auto":
        are_pairs = all(e.is_pair and sum(m["role"] == "user" for m in e.messages) == 1 for e in firsts)
        settings.format = "plain" if are_pairs and not tokenizer.chat_template else "chat"
    settings.sample_prompts = settings.sample_prompts or short_questions(firsts)
    core.say(f"format    chat, in {template}" if settings.format == "chat" else "format    plain")
    return with_format(tokenizer, settings.format)


def _fit_to_data(settings: Settings, start: core.Pretrained, mix: Mix, max_tokens: int, is_mode_sft: bool) -> None:
    fit_seq_len(settings, mix, least=256, most=max_tokens)
    core.fill_in(settings, export_hf=start.is_hugging_face)
    fit_model(settings, start, settings.seq_len, lr=2e-3 * narrowness(start.model) ** 2)
    mix.pack()
    if is_mode_sft:
        unpad_budget(settings, mix, max_tokens)
    fit_budget(settings, start.model, mix, most_tokens=3e9, most_rows=2**16 // settings.seq_len)
    fit_eval_every(settings, budget_steps(settings, mix))


if __name__ == "__main__":
    core.run_script(main)
