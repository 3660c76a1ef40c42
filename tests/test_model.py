import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import core
import pretrain
from interop.adapter import CappedCrossEntropy
from tests.helpers import lively_model, optimizer_for, prepared, rows_with_targets, some_ids, train_config


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["Qwen3", "Llama"])
def test_logits_equal_transformers(family, tied):
    model = lively_model(qk_norm=family == "Qwen3", tie_embeddings=tied, rope_theta=500.0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=8, rope_theta=500.0, rms_norm_eps=1e-6, tie_word_embeddings=tied,
    )  # fmt: skip
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items() if "lm_head" not in name}
    reference.load_state_dict(weights | {"lm_head.weight": model.head})
    ids = some_ids(2, 32)
    torch.testing.assert_close(model(ids)[0], reference(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_chunked_loss_and_gradients_equal_plain_cross_entropy(cap, tied):
    model = lively_model(tie_embeddings=tied)
    if cap:
        model.criterion = CappedCrossEntropy(cap)
    batch = core.Batch.of(rows_with_targets([128] * 8 + [0, 1, 77]))  # three chunks
    logits = model(batch.inputs)[0]
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected, got = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()), model.loss(batch) / 1102
    torch.testing.assert_close(got, expected)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (got, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_the_output_matrix_sees_only_targets_and_a_chunk_at_a_time():
    model, sizes = lively_model(), []
    model.criterion.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    model.loss(core.Batch.of(rows_with_targets([100] * 6)))
    assert sizes == [512, 88]


@pytest.mark.parametrize("packed", [False, True])
def test_bfloat16_takes_other_kernels_to_the_same_gradients(packed):
    model, rows = lively_model(), rows_with_targets([128, 90])
    batch = core.Batch.of([row._replace(positions=np.arange(128) % 50 if packed else None) for row in rows])
    exact = torch.autograd.grad(model.loss(batch), list(model.parameters()))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(batch)
    for got, expected in zip(torch.autograd.grad(loss, list(model.parameters())), exact, strict=True):
        assert (got - expected).norm() < 0.1 * expected.norm()


def test_packed_documents_do_not_see_each_other():
    model, ids = lively_model(), some_ids(1, 20)
    packed = model(ids, positions=torch.cat([torch.arange(7), torch.arange(13)])[None])[0]
    torch.testing.assert_close(packed[:, 7:], model(ids[:, 7:])[0], atol=1e-4, rtol=0)
    assert not torch.allclose(packed[:, 7:], model(ids)[0][:, 7:], atol=0.1)


def test_cached_logits_equal_uncached_for_single_tokens_and_chunks():
    model, ids, cache = lively_model(), some_ids(2, 30), core.KVCache()
    with torch.no_grad():
        pieces = [model(piece, cache=cache)[0] for piece in ids.split([3, 1, 1, 9, 1, 15], dim=1)]
        torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids)[0], atol=1e-4, rtol=0)


def test_rope_tells_positions_256_and_257_apart_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        cos, _ = core._rope_table(lively_model().config, torch.tensor([[256, 257]]))
    assert cos[0, :, 0, 0].tolist() == pytest.approx(np.cos([256, 257]), abs=1e-5)


@pytest.mark.parametrize(
    ("size", "tied", "millions"),
    [
        ("1m", False, 1),
        ("5m", False, 5),
        ("30m", False, 31),
        ("100m", True, 99),
        ("100m", False, 123),
        ("200m", True, 213),
        ("1b", False, 1033),
    ],
)
def test_presets_have_the_size_of_their_name(tokens, size, tied, millions):
    preset = pretrain._PRESETS[size]
    model, *_ = prepared(tokens, size=size, tie_embeddings=tied, vocab_size=preset.vocab_size)
    assert core.count_parameters(model) / 1e6 == pytest.approx(millions, abs=1)
    assert tied or preset.n_weights == pytest.approx(core.count_parameters(model), rel=0.001)
    assert preset.flops_per_token == pytest.approx(model.flops_per_token(preset.seq_len), rel=0.001)


def test_kv_heads_and_feed_forward_follow_heads_and_width(tokens):
    wide, odd = (prepared(tokens, size="100m", n_embd=64 * heads, n_head=heads)[0].config for heads in (24, 6))
    assert (wide.n_kv_head, wide.d_ff, odd.n_kv_head, odd.d_ff) == (6, 4096, 2, 1024)


def test_adamw_equals_torch_and_never_decays_norms():
    ours, theirs, ids = lively_model(), lively_model(), some_ids(2, 9)
    groups = [
        {"params": [w for w in theirs.parameters() if w.ndim == n], "weight_decay": decay}
        for n, decay in ((2, 0.1), (1, 0))
    ]
    optimizer, reference = optimizer_for(ours, optimizer="adamw"), torch.optim.AdamW(groups, 0.01, (0.8, 0.95), 1e-10)
    for _ in range(3):
        ours.zero_grad()
        ours(ids[:, :-1], ids[:, 1:])[1].backward()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = mine.grad.clone()
        optimizer.step(0.01, skip=torch.tensor(False))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_in_stacks_equals_torchs_one_matrix_at_a_time():
    ours, theirs, start = lively_model(), lively_model(), lively_model()
    optimizer = optimizer_for(ours)
    hidden = [name for name, weight in ours.named_parameters() if name.startswith("layers") and weight.ndim == 2]
    assert list(optimizer.groups["muon"]) == hidden
    reference = torch.optim.Muon(map(theirs.get_parameter, hidden), lr=0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        optimizer.step(0.01, skip=torch.tensor(False))
        reference.step()
    for name in hidden:
        got, expected = (model.get_parameter(name) - start.get_parameter(name) for model in (ours, theirs))
        assert (got - expected).norm() < 0.05 * expected.norm()  # torch's works in bfloat16


def test_normuon_divides_each_neurons_update_by_its_running_size():
    model = lively_model()
    optimizer, weight = optimizer_for(model, core.OptimizerConfig({}, normuon=True)), model.layers[1].mlp.up_proj.weight
    expected, mean, square = weight.detach().clone(), 0, 1 / 48
    for _ in range(3):
        for each in model.parameters():
            each.grad = torch.randn_like(each) * torch.logspace(0, -1, len(each)).view(-1, *[1] * (each.ndim - 1))
        mean = 0.95 * mean + 0.05 * weight.grad
        ahead = 0.95 * mean + 0.05 * weight.grad
        left, values, right = torch.linalg.svd(ahead / ahead.norm(), full_matrices=False)
        for a, b, c in core._NEWTON_SCHULZ:
            values = a * values + b * values**3 + c * values**5
        update = left * values @ right
        square = 0.95 * square + 0.05 * update.square().mean(1, keepdim=True)
        expected = expected * (1 - 0.01 * 0.1) - 0.01 * 0.2 * update / square.sqrt()
        optimizer.step(0.01, skip=torch.tensor(False))
    torch.testing.assert_close(weight.detach(), expected)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_precision_follows_the_card(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert core.pick_dtype("auto", torch.device("cuda")) == expected


def test_the_allocator_is_set_unless_the_user_did(monkeypatch):
    for given, expected in (({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": "mine"}, None)):
        monkeypatch.setattr(core.os, "environ", given)
        core.pick_device("cpu")
        assert given.get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_the_default_batch_follows_the_cards_memory(tokens, monkeypatch):
    model, *_ = prepared(tokens, size="100m", vocab_size=32000)

    def rows(gib, **flags):
        monkeypatch.setattr(core, "gpu_bytes", lambda _: gib * 2**30)
        config = train_config(seq_len=1024, dtype="bfloat16", **flags)
        return core.Estimate(model, config, torch.device("cuda"), core.Workload()).rows_that_fit()

    assert 1 == rows(2) < rows(15) == rows(80, max_vram_gib=15) < rows(15, activation_checkpointing=True) <= rows(80)
