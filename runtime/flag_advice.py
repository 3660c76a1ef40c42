"""What to tell a user who gives a flag that does not exist."""

import difflib
from collections.abc import Collection

# For each of our settings, the names that transformers, TRL, peft and nanoGPT have for it or for its nearest kin
_NAMES_ELSEWHERE = {
    "activation_checkpointing": "gradient_checkpointing",
    "base": "model_name_or_path model_name model init_from",
    "batch_size": "per_device_train_batch_size per_device_eval_batch_size micro_batch_size",
    "best_on": "metric_for_best_model",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "chat_template": "chat_template_path",
    "ckpt": "model_name_or_path model_name checkpoint",
    "compile": "torch_compile",
    "data": "dataset dataset_name train_file data_files",
    "device": "use_cpu no_cuda",
    "dtype": "bf16 fp16 torch_dtype",
    "epochs": "num_train_epochs num_epochs",
    "eval_every": "eval_steps eval_strategy evaluation_strategy eval_interval",
    "grad_accum_steps": "gradient_accumulation_steps",
    "grad_clip": "max_grad_norm",
    "group_size": "num_generations",
    "keep_last": "save_total_limit",
    "log_every": "logging_steps log_interval",
    "lora_rank": "lora_r use_peft",
    "lr": "learning_rate",
    "max_new_tokens": "max_completion_length max_length max_tokens",
    "max_steps": "max_iters",
    "max_turns": "max_tool_calling_iterations",
    "num_samples": "num_return_sequences",
    "optimizer": "optim",
    "out": "output_dir out_dir",
    "overwrite": "overwrite_output_dir",
    "patience": "early_stopping_patience",
    "push_to_hub": "hub_model_id",
    "resume_from": "resume_from_checkpoint",
    "reward": "reward_funcs",
    "save_every": "save_steps save_strategy",
    "schedule": "lr_scheduler_type",
    "seq_len": "max_length max_seq_length block_size",
    "shard": "fsdp deepspeed",
    "split": "dataset_train_split",
    "stop": "stop_strings",
    "subset": "dataset_config dataset_config_name",
    "timeout_min": "ddp_timeout",
    "tokenizer": "tokenizer_name",
    "tracker": "report_to",
    "train_on_prompt": "completion_only_loss assistant_only_loss",
    "val_data": "validation_file",
    "val_split": "dataset_test_split",
    "warmup_steps": "warmup_ratio warmup_iters",
}


def advice_on(flag: str, settings: Collection[str]) -> str:
    """Names the setting that is known elsewhere by that name, or else the one that is spelled most alike."""
    ours_by_name = {name: name for name in settings}
    for ours, theirs in _NAMES_ELSEWHERE.items():
        if ours in settings:
            ours_by_name |= {name: ours for name in theirs.split() if name not in settings}
    nearest = difflib.get_close_matches(flag.lower(), ours_by_name, n=1, cutoff=0.7)
    return f"did you mean --{ours_by_name[nearest[0]]}?" if nearest else "see --help."
