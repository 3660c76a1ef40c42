"""The loss and the gradient of dpo.py and grpo.py beside those of TRL's trainers, in float32. It needs trl.

python -m bench.trl_parity --pairs=pairs.json --questions=gsm8k/train.jsonl

Each side takes two plain gradient steps on the same rows, and TRL is given our completions. The second step is
compared, since in the first the policy is still the reference.
"""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import core
from bench.alignment import read_rows, run_ours, trl_trainer
from bench.harness import print_row, read_log
from runtime.optim import TorchOptimizer
from training.groups import Group
from training.rollouts import Rollouts

pairs: str = ""  # a JSON list of rows with an instruction, an input, chosen and rejected
questions: str = ""  # a JSONL file of questions
base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the model to tune

_LR, _N_PAIRS, _N_PROMPTS, _GROUP_SIZE, _NEW_TOKENS = 2e-4, 4, 2, 3, 16
# A name, the recipe, its settings and TRL's
_CASES: list[tuple[str, str, dict[str, Any], dict[str, Any]]] = [
    ("DPO", "dpo", {}, {}),
    (
        "DPO, length-normalised",
        "dpo",
        {"length_normalize": True, "beta": 5},
        {"loss_type": ["sigmoid_norm"], "beta": 5},
    ),
    ("GRPO", "grpo", {}, {}),
    ("GRPO, KL, temperature 0.8", "grpo", {"beta": 0.5, "temperature": 0.8}, {"beta": 0.5, "temperature": 0.8}),
]
_Step = tuple[float, dict[str, Tensor]]  # the loss, and the gradient by the weights' names


def _recording_sgd(model: torch.nn.Module, grads: dict[str, Tensor]) -> torch.optim.SGD:
    def record(*_: Any) -> None:
        grads.update(
            {k.removeprefix("model."): w.grad.clone() for k, w in model.named_parameters() if w.grad is not None}
        )

    optimizer = torch.optim.SGD(model.parameters(), _LR)
    optimizer.register_step_pre_hook(record)
    return optimizer


def _ours(recipe: str, base: str, rows: Sequence[Any], flags: Mapping[str, Any], sampled: list[Group]) -> _Step:
    grads: dict[str, Tensor] = {}
    sample_groups = Rollouts.sample_groups

    def keep_groups(rollouts: Rollouts) -> list[Group]:
        sampled.extend(groups := sample_groups(rollouts))
        return groups

    def build_optimizer(run: core.Run) -> TorchOptimizer:
        return TorchOptimizer(_recording_sgd(run.model, grads), run.model, _LR)

    shape: dict[str, Any] = {"group_size": _GROUP_SIZE, "prompts_per_step": _N_PROMPTS, "max_new_tokens": _NEW_TOKENS}
    if recipe == "dpo":
        shape = {"seq_len": 512, "global_tokens": 1024}  # two rows hold all the pairs
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(core.Run, "_build_optimizer", build_optimizer),
        mock.patch.object(Rollouts, "sample_groups", keep_groups),
    ):
        steady = {"lr": _LR, "schedule": "constant", "warmup_steps": 0, "grad_clip": 0, "dtype": "float32"}
        run_ours(recipe, base, rows, folder, max_steps=2, **steady, **shape, **flags)
        return float(read_log(Path(folder, "out"))[-1]["train_loss"]), grads


def _trl(recipe: str, base: str, rows: Sequence[Any], options: Mapping[str, Any], sampled: list[Group]) -> _Step:
    def our_completions(prompt_ids: list[list[int]], *_: Any) -> tuple[list[list[int]], None, None]:
        groups = {tuple(group.question.ids): group for group in (sampled.pop(0) for _ in range(_N_PROMPTS))}
        return [groups[tuple(ids)].completions[n % _GROUP_SIZE].ids for n, ids in enumerate(prompt_ids)], None, None

    if recipe == "dpo":
        rows, shape = _as_text(rows, base), {"per_device_train_batch_size": _N_PAIRS}
    else:
        shape = {"per_device_train_batch_size": _N_PROMPTS * _GROUP_SIZE, "num_generations": _GROUP_SIZE}
    grads: dict[str, Tensor] = {}
    with tempfile.TemporaryDirectory() as folder:
        steady = {"learning_rate": _LR, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
        trainer = trl_trainer(recipe, base, rows, folder, max_steps=2, logging_steps=1, **steady, **shape, **options)
        trainer.optimizer, trainer._generate_single_turn = _recording_sgd(trainer.model, grads), our_completions
        # transformers gives the pad token's embedding no gradient, and SmolLM2 pads with the token that ends a turn.
        trainer.model.get_input_embeddings().padding_idx = None
        trainer.train()
    return trainer.state.log_history[1]["loss"], grads


def _as_text(pairs: Sequence[Any], base: str) -> list[dict[str, str]]:
    """TRL then ends an answer at its stop token, as we do, and not at the line break that the template adds."""
    from transformers import AutoTokenizer

    render = partial(AutoTokenizer.from_pretrained(base).apply_chat_template, tokenize=False)
    return [
        {"prompt": render(pair["prompt"], add_generation_prompt=True)}
        | {side: pair[side][0]["content"] for side in ("chosen", "rejected")}
        for pair in pairs
    ]


def main(**overrides: Any) -> None:
    settings = core.read_settings(__name__, overrides, machine=())
    if not (Path(settings.pairs).is_file() and Path(settings.questions).is_file()):
        raise core.UserError("give both --pairs and --questions.")
    print_row("", "our loss", "TRL's", "relative difference of the gradients", heading=True)
    for name, recipe, flags, options in _CASES:
        path, count = (settings.pairs, _N_PAIRS) if recipe == "dpo" else (settings.questions, _N_PROMPTS)
        rows, sampled = read_rows(path, recipe, count + 1), list[Group]()
        with redirect_stdout(StringIO()):
            loss, grads = _ours(recipe, settings.base, rows, flags, sampled)
            their_loss, their_grads = _trl(recipe, settings.base, rows, options, sampled)
        error = torch.nn.utils.get_total_norm([grads[key] - grad for key, grad in their_grads.items()])
        size = torch.nn.utils.get_total_norm(their_grads.values())
        print_row(name, f"{loss:.6f}", f"{their_loss:.6f}", f"{error / size:.1e}")


if __name__ == "__main__":
    core.run_script(main)
