"""Takes two steps on several ranks, and writes down what this rank did in the second."""

import json
from pathlib import Path

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import core
from runtime import optim
from runtime.files import digest
from tests.helpers import lively_model, rows_with_targets, run_settings


def main():
    model, events, stacks = lively_model(n_layer=3, n_embd=192, n_kv_head=4, d_ff=256), [], []
    orthogonalise = optim._newton_schulz
    optim._newton_schulz = lambda stack, *rest: stacks.append(len(stack)) or orthogonalise(stack, *rest)

    def reduce(group, bucket):
        events.append("reduce")
        return allreduce_hook(group, bucket)

    settings = run_settings(seq_len=128, global_tokens=768, batch_size=1, max_steps=2)
    with core.Run(model, None, rows_with_targets([99] * 6), settings) as run:
        for step in run:
            if step == 2:  # the first has wrapped the model in DDP
                stacks.clear()
                run._parallel.module.register_comm_hook(None, reduce)
                model.layers[0].input_layernorm.weight.register_hook(lambda _: events.append("first layer done"))
            run.train_step()
    weights = digest(*(weight.detach().numpy().tobytes() for weight in model.parameters()))
    Path(f"rank_{core.rank()}.json").write_text(
        json.dumps({"orthogonalised": sum(stacks), "weights": weights, "events": events})
    )
