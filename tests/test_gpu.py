"""Skipped where there is no GPU. Each compares with the same run on the CPU."""

import sys

import numpy as np
import pytest
import torch

import core
import cpt
import sample
from inference.engine import Decoding, complete
from interop.packed_attention import for_tuning
from tests.helpers import (
    BYTES,
    ROOT,
    TINY,
    column,
    command,
    lively_model,
    load,
    prose,
    read_log,
    rows_with_targets,
    run,
    run_settings,
    train,
    write_jsonl,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"device": "cuda", "dtype": "auto"}, marks=needs_cuda),
        pytest.param({"device": "cuda", "dtype": "auto", "compile": True}, marks=needs_cuda),
        pytest.param({"device": "cuda", "dtype": "float16", "compile": False}, marks=needs_cuda),
        pytest.param({"device": "cuda", "activation_checkpointing": True}, marks=needs_cuda),
        pytest.param({"device": "mps", "dtype": "auto"}, marks=needs_mps),
    ],
)
def test_training_resuming_and_sampling_follow_the_cpu(text, flags, capsys):
    shape = {"n_embd": 128, "schedule": "constant"}
    expected = train(text, max_steps=20, out="cpu", **shape)
    train(text, max_steps=10, **shape, **flags)
    log = train(text, max_steps=20, **shape, **flags)
    assert "compile failed" not in capsys.readouterr().err
    assert column(log, "val_loss")[-1] == pytest.approx(column(expected, "val_loss")[-1], abs=0.15)
    assert all(weight.is_cpu and weight.dtype == torch.float32 for weight in load()["model"].values())
    sample.main(prompt="the", device=flags["device"])
    assert capsys.readouterr().out.startswith("the")


@needs_cuda
@pytest.mark.parametrize("compile", [False, True])
def test_packed_documents_follow_the_cpu(text, compile, capsys):
    train(text, max_steps=20, n_embd=128, seq_len=256, global_tokens=512)
    data = write_jsonl("a.jsonl", [{"text": text} for text in prose(200).split("\n\n")])
    for device in ("cpu", "cuda"):
        flags = {"out": device, "device": device, "compile": compile and device == "cuda"}
        cpt.main(data=data, max_steps=5, global_tokens=512, log_every=1, **flags)
    assert "compile failed" not in capsys.readouterr().err
    assert column(read_log("cuda"), "train_loss") == pytest.approx(column(read_log("cpu"), "train_loss"), abs=0.03)


@needs_cuda
def test_the_variable_length_kernel_gives_the_gradients_of_the_dense_mask():
    dense = lively_model(n_embd=128).cuda()
    varlen = for_tuning(dense, core.Settings(seq_len=128, doc_mask=True, lora_rank=0))
    rows = [row._replace(positions=np.arange(128) % 50) for row in rows_with_targets([128, 90])]
    gradients = []
    for model in (dense, varlen):
        with torch.autocast("cuda", torch.float16), core.without_cudnn():
            loss = model.loss(model.to_device(core.Batch.of(rows), torch.device("cuda")))
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()


@needs_cuda
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_a_step_never_makes_the_gpu_wait(dtype):
    rows = rows_with_targets([128, 50, 9, 128])
    settings = run_settings(device="cuda", dtype=dtype, seq_len=128, global_tokens=256, max_steps=3, compile=False)
    with core.Run(lively_model(), None, rows, settings) as training:
        for step in training:
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")  # the first allocates
            try:
                training.train_step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert training.step == 3


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_a_replayed_graph_gives_the_tokens_of_whole_passes(compiled, capsys):
    model, prompt = lively_model(vocab_size=259, seq_len=512).cuda(), list(range(1, 240))  # the cache grows at 256
    endless, cache = core.Tokenizer(BYTES.definition), core.KVCache(compiled=compiled)
    ids = [token for (token,) in core.generate(model, endless, [prompt], 40, core.Sampler(temperature=0), cache=cache)]
    logits = model(torch.tensor([prompt + ids[:-1]], device="cuda"))[0][0, -40:]
    assert (logits.amax(-1) - logits[range(40), ids]).max() < 0.05  # an earlier test may have turned on TF32
    assert "failed" not in capsys.readouterr().err


@needs_cuda
@pytest.mark.parametrize(("compiled", "autocast"), [(False, False), (True, False), (False, True)])
def test_replayed_graphs_give_many_prompts_the_log_probs_of_whole_passes(compiled, autocast, capsys):
    model = lively_model(vocab_size=259, seq_len=512).cuda()
    tokenizer = core.Tokenizer(BYTES.definition, extra_stop_ids=tuple(range(0, 259, 19)))
    prompts = [[n + 1] * (1 + 5 * n) for n in range(50)]
    decoding = Decoding(sampler=core.Sampler(1.0, 0), max_new_tokens=40, batch_size=24, compiled=compiled)
    with torch.autocast("cuda", torch.float16, enabled=autocast):
        results = list(complete(model, tokenizer, prompts, decoding))
    for prompt, ((ids, log_probs, _, _),) in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt + ids[:-1]], device="cuda"))[0][0, -len(ids) :].log_softmax(-1)
        assert log_probs == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=0.1)
    assert "warning" not in capsys.readouterr().err


@needs_cuda
def test_lora_on_a_base_in_16_bits_follows_the_cpu(base, text):
    for device in ("cpu", "cuda"):
        cpt.main(base=base, data=text, out=device, device=device, max_steps=5, lora_rank=4, log_every=1)
    assert column(read_log("cuda"), "train_loss") == pytest.approx(column(read_log("cpu"), "train_loss"), abs=0.03)
    assert torch.equal(*(load(path)["model"]["lm_head.weight"] for path in (base, "cuda/best.pt")))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_shard_follows_ddp_over_nccl_and_resumes(text):
    flags = TINY | {"data": text, "vocab_size": 300, "device": "cuda", "dtype": "auto", "schedule": "constant"}
    for out, shard, steps in (("ddp", False, 10), ("out", True, 5), ("out", True, 10)):
        run(command("pretrain.py", 2, out=out, shard=shard, max_steps=steps, **flags))
    assert column(read_log(), "train_loss") == pytest.approx(column(read_log("ddp"), "train_loss"), abs=0.03)


@needs_cuda
def test_max_vram_is_enforced(tokens):
    try:
        with pytest.raises(core.UserError, match="out of memory"):
            train(tokens, device="cuda", n_embd=2048, max_vram_gib=0.1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
def test_a_layer_that_no_graph_can_hold_still_samples(base):
    """In a process of its own: a capture that failed may leave CUDA unfit for other tests."""
    edit = f"mlp = type(core.load_checkpoint({str(base)!r}).model.layers[0].mlp); plain = mlp.forward"
    edit += "; mlp.forward = lambda *given: plain(*given) * bool(given[1].any())"
    script = f"import core, sample; {edit}; sample.main(ckpt={str(base)!r}, prompt='the', max_new_tokens=9)"
    assert "sampling runs without" in run([sys.executable, "-c", script], cwd=ROOT).stderr
