"""Before step 1, a run finds a micro-batch that fits, and checks the fast path against the plain one."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import core
import cpt
import pretrain
from runtime.estimate import Estimate
from runtime.kernels import FAST_PATH
from runtime.preflight import Preflight
from tests import emulated_cuda
from tests.gpu.test_recipes import GPU, RECIPES, SAME_PRESET, assert_follows_the_cpu
from tests.helpers import TINY, column, hf_folder, load, read_log, train
from tests.processes import Job
from training import packed_attention

# A row's activations take more memory than the weights with their state.
DEEP = GPU | {"n_layer": 4, "n_embd": 32, "n_head": 1, "seq_len": 128, "global_tokens": 1024, "max_steps": 2}
DEEP["eval_tokens"] = 128


def leave_free(card, mib):
    card.share_with_another_process(card.spec.total_bytes - card.memory.held - int(mib * 2**20))


def settings_of(out="out"):
    return json.loads(Path(out, "settings.json").read_text())


@pytest.mark.emulated("H100")
@pytest.mark.parametrize("is_estimate_right", [True, False])
def test_a_card_that_is_partly_taken_gets_smaller_micro_batches(text, card, fallbacks, monkeypatch, is_estimate_right):
    expected = train(text, out="roomy", **DEEP)
    if not is_estimate_right:
        monkeypatch.setattr(Estimate, "peak_at", lambda *_, **__: 0)
    leave_free(card, 0.55 * card.memory.peak / 2**20)
    log = train(text, **DEEP)
    assert settings_of("roomy")["batch_size"] == 8 > settings_of()["batch_size"]
    assert column(log, "tokens") == column(expected, "tokens")
    assert column(log, "train_loss") == pytest.approx(column(expected, "train_loss"), abs=0.01)
    assert "8 does not fit" in fallbacks[0] and "checkpointing" not in fallbacks[-1]
    fallbacks.clear()


@pytest.mark.emulated("H100")
def test_activations_are_recomputed_if_one_row_is_too_much(text, card, fallbacks, capsys):
    long_rows = DEEP | {"seq_len": 512, "n_layer": 8, "max_steps": 1}
    expected = train(text, out="roomy", batch_size=1, **long_rows)
    leave_free(card, 0.7 * card.memory.peak / 2**20)
    log = train(text, **long_rows)
    assert "bfloat16, activation checkpointing" in capsys.readouterr().out
    assert column(log, "train_loss") == pytest.approx(column(expected, "train_loss"), abs=0.01)
    assert not settings_of()["activation_checkpointing"]  # A resumed run decides again.
    fallbacks.clear()


@pytest.mark.emulated("H100")
def test_a_batch_size_of_the_users_is_refused_with_a_remedy_that_works_and_nothing_is_lost(text, card):
    train(text, **DEEP)
    before = load()["model"]
    leave_free(card, 0.55 * card.memory.peak / 2**20)
    with pytest.raises(core.UserError, match="out of memory in a trial of batch_size 8") as refusal:
        train(text, batch_size=8, overwrite=True, **DEEP)
    torch.testing.assert_close(load()["model"], before, atol=0, rtol=0)
    remedy = dict(re.findall(r"--(\w+)=(\w+)", str(refusal.value)))
    del refusal  # Its traceback holds the run's tensors.
    assert len(column(train(text, overwrite=True, **DEEP | remedy), "train_loss")) == 2


@pytest.mark.emulated("H100")
def test_an_update_that_cannot_fit_is_refused_before_step_1_and_the_other_process_is_named(tokens, card, fallbacks):
    wide = GPU | {"n_embd": 256, "n_layer": 2, "seq_len": 4, "global_tokens": 4, "max_steps": 1, "eval_tokens": 4}
    train(tokens, out="roomy", **wide)
    leave_free(card, 0.97 * card.memory.peak / 2**20)
    with pytest.raises(core.UserError, match=r"in a trial.*Other processes hold 79\.\d GiB"):
        train(tokens, **wide)
    fallbacks.clear()


def second_card_is_nearly_full():
    card = emulated_cuda.install()
    if core.rank() == 1:
        leave_free(card, 3.5)
    plain = core.Run.train_step
    core.Run.train_step = lambda run: (print("batch_size is", run.plan.batch_size), plain(run))


@pytest.mark.emulated("H100")
@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build of torch calls the driver in DDP")
@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_all_ranks_take_the_micro_batch_that_the_fullest_card_allows(text, shard):
    flags = DEEP | {"global_tokens": 2048, "sample_every": 0}
    expected = train(text, out="alone", **flags)
    job = Job("pretrain", 2, second_card_is_nearly_full, data=text, vocab_size=300, shard=shard, **TINY | flags)
    job.wait()
    (size,) = {size for printed in job.printed for size in re.findall(r"batch_size is (\d+)", printed)}
    assert int(size) < 8
    assert column(read_log(), "train_loss") == pytest.approx(column(expected, "train_loss"), abs=0.01)


def assert_took_the_plain_path(fallbacks, cause):
    assert re.search(f"fast path failed its check.*{cause}", fallbacks.pop())
    assert FAST_PATH.is_on  # for the next run in this process


def leaks(attend, cu_seqlens, q, k, v):
    return attend(torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.size(2), q, k, v)


def loses_the_keys_gradient(attend, cu_seqlens, q, k, v):
    return attend(cu_seqlens, q, k.detach() + 0 * k, v)


def raises(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.emulated("H100")
@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("recipe", "fault", "cause"),
    [("cpt", leaks, "off by"), ("sft", loses_the_keys_gradient, "self_attn.k_"), ("dpo", raises, "no kernel image")],
)
def test_a_wrong_variable_length_kernel_is_not_used(base, recipe, fault, cause, monkeypatch, fallbacks):
    wrong = partial(fault, packed_attention._attend_within_documents)
    monkeypatch.setattr(packed_attention, "_attend_within_documents", wrong)
    assert_follows_the_cpu(recipe, base)
    assert_took_the_plain_path(fallbacks, cause)


@pytest.mark.long
@pytest.mark.emulated
def test_a_miscompiled_backward_pass_is_found_though_a_new_models_attention_has_no_effect(text, monkeypatch, fallbacks):
    def miscompile(graph, _inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
            with graph.graph.inserting_before(node):
                node.update_arg(0, graph.graph.call_method("detach", (node.args[0],)))
        graph.recompile()
        return graph.forward

    expected = train(text, max_steps=3, out="plain", **GPU)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=miscompile))
    log = train(text, max_steps=3, compile=True, **GPU)
    assert_took_the_plain_path(fallbacks, "self_attn.q_")
    assert settings_of()["compile"] is False
    assert column(log, "train_loss") == pytest.approx(column(expected, "train_loss"), abs=0.01)


@pytest.mark.emulated
def test_a_loss_that_is_not_finite_on_the_fast_path_alone_is_found(text, monkeypatch, fallbacks):
    monkeypatch.setattr(torch, "log1p", lambda x: x * torch.nan)
    assert len(column(train(text, max_steps=2, prime=False, **GPU), "train_loss")) == 2
    assert_took_the_plain_path(fallbacks, "its loss is off by inf")


@pytest.mark.usefixtures("files")
def test_dropout_raises_no_false_alarm_and_stays_on(monkeypatch):
    pytest.importorskip("transformers")
    hf_folder("hf", "gpt2", resid_pdrop=0.5)
    rates, step = set(), core.Run.train_step
    monkeypatch.setattr(core.Run, "train_step", lambda run: (rates.add(run.model.blocks[0].mlp.dropout.p), step(run)))
    cpt.main(base="hf", **RECIPES["cpt"] | GPU)
    assert rates == {0.5}


NOISY_MODEL = """
import torch

class Bigram(torch.nn.Embedding):
    def forward(self, idx, targets=None):
        logits = torch.nn.functional.dropout(super().forward(idx), 0.5, self.training)
        return logits, torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

def get_model(config):
    return Bigram(64, 64)
"""


def test_a_model_that_draws_random_numbers_is_said_to_go_unchecked(tokens, fallbacks):
    Path("model.py").write_text(NOISY_MODEL)
    train(tokens, max_steps=1, model="model.py", **GPU)
    assert "draws random numbers" in fallbacks.pop()


@pytest.mark.emulated("H100")
@pytest.mark.usefixtures("files")
def test_a_run_goes_on_if_only_the_plain_path_lacks_memory(base, card, monkeypatch, fallbacks):
    def huge_mask(positions, cache=None, mask=core.attention_mask):
        torch.empty(card.spec.total_bytes * positions.is_cuda, device="cuda")
        return mask(positions, cache)

    monkeypatch.setattr(core, "attention_mask", huge_mask)
    assert_follows_the_cpu("cpt", base)
    assert "the plain one needs more memory" in fallbacks.pop()


def test_the_trial_changes_no_weight(tokens):
    for device in ("cpu", "cuda"):
        train(tokens, out=device, device=device, max_steps=1, lr=1e-30, optimizer="adamw", **SAME_PRESET)
    torch.testing.assert_close(load("cuda/last.pt")["model"], load("cpu/last.pt")["model"], atol=1e-20, rtol=0)


@pytest.mark.emulated
def test_the_plan_for_a_card_elsewhere_is_that_of_the_run_on_it(text, card, capsys, monkeypatch):
    flags = {"data": text, "size": "100m", "vocab_size": 300, "tokens": 1e8, "compile": False}
    monkeypatch.setattr(core.Run, "__iter__", lambda _: iter(()))
    monkeypatch.setattr(Preflight, "_check_fast_path", lambda *_: "")
    plans = []
    for where in ({"plan_for": card.spec.name.split()[1]}, {"device": "cuda"}):
        with card.dry():
            pretrain.main(prime=False, **flags | where)
        plans.append(re.findall(r"^(?:model|memory|step|budget|time) .*", capsys.readouterr().out, re.M))
    assert len(plans[0]) == 5 and plans[0] == plans[1]
