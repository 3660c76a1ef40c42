"""What a LoRA run saves, its way through peft and back, and that it learns to stop."""

import json
import re
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import core
import cpt
import finetune_mix
import sft
from loaders.chat import ChatFormat
from loaders.formats import with_format
from loaders.templates import CHATML
from tests.helpers import (
    CPU,
    assert_same_logits,
    column,
    edit_json,
    enliven,
    hf_folder,
    load,
    open_model,
    prose,
    read_log,
    sampled,
    small_tokenizer,
    some_ids,
    train,
    untimed,
    write_jsonl,
)
from tests.processes import Job, at, signalled
from tools import export

LORA = CPU | {"base": "hf", "data": "a.jsonl", "out": "out", "seq_len": 64, "global_tokens": 128, "lora_rank": 2}
LORA |= {"lr": 0.01, "max_steps": 4, "schedule": "constant", "warmup_steps": 0}


@pytest.fixture(autouse=True)
def _pairs():
    write_jsonl("a.jsonl", [{"prompt": f"the cat {n}", "response": prose(1, n)[:20]} for n in range(60)])


def without_chatml_tokens():
    path = Path("hf/tokenizer.json")
    path.write_text(path.read_text("utf-8").replace("<|im_", "<|unused_"), "utf-8")


def logits_of(name, ids):
    return open_model(name).model(ids)[0]


# Saves ----------------------------------------------------------------------------------------------------------------


def test_periodic_saves_hold_only_what_is_trained_and_the_last_best_pt_stands_alone():
    hf_folder("hf", "llama", hidden_size=128, intermediate_size=512)
    cpt.main(**LORA, save_every=1, keep_every=2, eval_every=2)
    whole = Path("hf/model.safetensors").stat().st_size
    assert max(Path("out", name).stat().st_size for name in ("last.pt", "step_2.pt")) < whole / 10
    assert [path.name for path in Path("out").glob("step-*")] == ["step-000004"]
    ids = some_ids(1, 9)
    expected = core.load_checkpoint("out/last.pt").model(ids)[0]
    shutil.move("hf", "moved")
    assert_same_logits(logits_of("out", ids), expected)

    with pytest.raises(core.UserError, match=r"its base .*hf' is not here: .* --base"):
        open_model("out/last.pt")
    export.main(ckpt="out/last.pt", base="moved", out="merged", dtype="f32")
    assert_same_logits(logits_of("merged", ids), expected)
    for adapter, ckpt in ((False, "out/last.pt"), (True, "out/best.pt")):
        with pytest.raises(core.UserError, match="merged has other weights than this LoRA was trained on"):
            export.main(ckpt=ckpt, base="merged", out="wrong", adapter=adapter)


def test_an_unfinished_run_outlives_the_base_that_its_own_run_replaces(base):
    flags = LORA | {"base": shutil.copytree(base.parent, "pre")}
    cpt.main(**flags | {"out": "whole"})
    Job("cpt", 1, at("stepping", 2, signalled(signal.SIGTERM)), **flags).wait(143)
    expected = logits_of("out/last.pt", ids := some_ids(1, 9))
    shutil.rmtree("pre")
    assert_same_logits(logits_of("out/last.pt", ids), expected)
    cpt.main(**flags | {"base": next(Path("out").glob("lora_base_*"))})
    assert_same_logits(logits_of("out/last.pt", ids), logits_of("whole/best.pt", ids))
    assert not list(Path("whole").glob("*lora_base*"))


def test_a_project_may_move_with_its_base_in_it(monkeypatch):
    hf_folder("here/hf", "llama")
    monkeypatch.chdir("here")
    cpt.main(**LORA | {"data": "../a.jsonl", "max_steps": 1})
    Path.cwd().rename("../there")
    assert_same_logits(*(logits_of(f"out/{name}.pt", some_ids(1, 9)) for name in ("last", "best")))


def test_an_earlier_best_pt_is_made_whole_with_its_own_adapters(monkeypatch):
    hf_folder("hf", "gpt2")
    losses = iter([5.0, 1.0, 2.0])
    monkeypatch.setattr(core.Run, "evaluate", lambda *_: {"val_loss": next(losses)})
    finetune_mix.main(**LORA, steps_per_round=2)
    best, ids = load("out/best.pt"), some_ids(1, 9)
    assert (best["step"], best["val_loss"], bool(best["model"])) == (2, 1.0, True)
    assert not load("out/model_round_01.pt")["model"]
    assert_same_logits(logits_of("out/best.pt", ids), logits_of("out/model_round_01.pt", ids))
    assert not torch.allclose(logits_of("out/best.pt", ids), logits_of("out/last.pt", ids), atol=0.01)


# To peft --------------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("family", "tied", "form"),
    [("llama", False, "plain"), ("qwen3", True, "chat"), ("qwen2", False, "chat"), ("gpt2", True, "chat")],
)
def test_peft_gives_an_exported_adapters_logits_and_so_do_we(family, tied, form, capsys):
    base = hf_folder("hf", family, tie_word_embeddings=tied)
    without_chatml_tokens()
    sft.main(**LORA, format=form)
    for _ in range(2):  # the second replaces the first
        export.main(ckpt="out", out="adapter", adapter=True)
    ids = torch.cat([some_ids(1, 9), torch.tensor([[300, 5, 301, 6]] if form == "chat" else [[5]])], 1)
    expected = logits_of("out", ids)
    assert not torch.allclose(expected[:, :9, :300], base(ids[:, :9]).logits, atol=0.1)
    assert ("trainable_token_indices" in Path("adapter/adapter_config.json").read_text()) == (form == "chat")

    snippet = {}
    exec(re.search("```python\n(.*)```", Path("adapter/README.md").read_text(), re.DOTALL)[1], snippet)
    assert_same_logits(snippet["model"](ids).logits, expected)
    assert_same_logits(logits_of("adapter", ids), expected)
    greedy = {"prompt": "the", "temperature": 0, "max_new_tokens": 5}
    assert sampled(capsys, ckpt="adapter", **greedy) == sampled(capsys, ckpt="out", **greedy)
    stop_ids = open_model("out").tokenizer.stop_ids
    assert snippet["model"].get_base_model().generation_config.eos_token_id == (stop_ids if form == "chat" else 0)
    Path("adapter/generation_config.json").unlink()  # as when peft saves it again
    assert open_model("adapter").tokenizer.stop_ids == stop_ids


def test_an_adapter_of_our_own_checkpoint_loads_over_its_export(text, capsys):
    small_tokenizer(".")
    train(text, out="ours", max_steps=2, vocab_size=320, tokenizer="tokenizer.json")
    cpt.main(**LORA | {"base": "ours"})
    export.main(ckpt="out", out="adapter", adapter=True)
    assert "peft cannot open the base" in capsys.readouterr().err
    export.main(ckpt="ours", out="hf", dtype="f32")  # without the 20 rows of padding
    export.main(ckpt="out", out="adapter", adapter=True, base="hf")
    model, ids = peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), some_ids(1, 9)
    assert_same_logits(model(ids).logits, logits_of("out", ids)[..., :300])


def test_what_an_adapter_cannot_hold_is_refused():
    hf_folder("hf", "llama")
    cpt.main(**LORA, rope_theta=1e5)
    for flags, message in [
        ({"ckpt": "out"}, "changed its base's RoPE"),
        ({"ckpt": "hf"}, "holds no LoRA weights"),
        ({"ckpt": "out", "out": "a.gguf"}, "writes a PEFT folder"),
    ]:
        with pytest.raises(core.UserError, match=message):
            export.main(**{"out": "adapter", "adapter": True} | flags)


# From peft ------------------------------------------------------------------------------------------------------------


def peft_folder(family="llama", tied=False, n_tokens=None, **options):
    """Saves a random adapter for a new base in hf/, and returns peft's model."""
    hf_folder("hf", family, tie_word_embeddings=tied)
    base = AutoModelForCausalLM.from_pretrained("hf")
    if n_tokens:
        base.resize_token_embeddings(n_tokens, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)).eval()
    enliven(torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad))
    model.save_pretrained("adapter")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"up_proj": 3, r"0\.mlp\.down_proj": 1}},
        {
            "rank_pattern": {"q_proj": 2},
            "layers_to_transform": [1],
            "modules_to_save": ["norm", "lm_head"],
            "tied": True,
        },
        {"family": "qwen2", "bias": "all"},
        {"family": "gpt2", "tied": True, "target_modules": ["c_attn", "wte", "lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"], "tied": True},
        {"target_modules": ["embed_tokens", "v_proj"], "tied": True, "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "tied": True, "ensure_weight_tying": True},
        {"n_tokens": 304, "tied": True},
        {"n_tokens": 304, "trainable_token_indices": [3, 302]},
        {"trainable_token_indices": [3, 9], "tied": True},
    ],
    ids=str,
)
def test_a_peft_folder_loads_with_pefts_logits_and_exports_with_them(options):
    model, ids = peft_folder(**options), torch.arange(12)[None]
    assert_same_logits(logits_of("adapter", ids), model(ids).logits)
    export.main(ckpt="adapter", out="merged", dtype="f32")
    assert_same_logits(
        AutoModelForCausalLM.from_pretrained("merged")(ids).logits[..., :300], model(ids).logits[..., :300]
    )


def test_an_adapter_beside_its_base_is_applied_and_serves_as_a_base(capsys):
    model, ids = peft_folder(), some_ids(1, 9)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(f"adapter/{name}", "hf")
    edit_json("hf/adapter_config.json", base_model_name_or_path="/gone")
    assert_same_logits(logits_of("hf", ids), model(ids).logits)
    assert "the adapter is applied" in capsys.readouterr().err
    cpt.main(**LORA, dry_run=True)
    cpt.main(**LORA | {"lr": 1e-9, "max_steps": 1})
    assert_same_logits(logits_of("out/last.pt", ids), model(ids).logits)
    with pytest.raises(core.UserError, match="is an adapter itself, which peft would leave out"):
        export.main(ckpt="out", out="second", adapter=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "has use_dora=True, which stockpot does not compute"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"an_option_of_next_year": [1]}, "an_option_of_next_year"),
        ({"feedforward_modules": ["a"], "peft_type": "IA3"}, "peft_type=IA3"),
        ({"base_model_name_or_path": "/gone"}, "its base '/gone' is not here: name it as base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "is not here"),
        ({"base_model_name_or_path": "adapter"}, "is its own base"),
        ({"base_model_name_or_path": "narrow"}, "q_proj does not fit this base"),
        ({"base_model_name_or_path": "short"}, "layers.1.self_attn.q_proj, which its base lacks"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(changes, message):
    peft_folder()
    hf_folder("narrow", "llama", hidden_size=16)
    hf_folder("short", "llama", num_hidden_layers=1)
    edit_json("adapter/adapter_config.json", **changes)
    with pytest.raises(core.UserError, match=message):
        open_model("adapter")


# Stopping -------------------------------------------------------------------------------------------------------------


@pytest.fixture
def like_qwen(base):
    """A trained base with a ChatML template, whose last 200 rows, <|im_end|>'s too, are all the same."""
    export.main(ckpt=base, out="hf", dtype="f32")
    model = AutoModelForCausalLM.from_pretrained("hf")
    model.resize_token_embeddings(500, mean_resizing=False)
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.data[300:] = table.weight.data[:300].mean(0)
    model.save_pretrained("hf")
    without_chatml_tokens()
    Path("hf/tokenizer.json").write_text(with_format(open_model("hf").tokenizer, "chat").definition, "utf-8")
    edit_json("hf/tokenizer_config.json", chat_template=CHATML)
    write_jsonl("a.jsonl", [{"prompt": prose(1, n)[:12], "response": "a dog ran over it"} for n in range(60)])


def chance_of_stopping(name):
    model, tokenizer, *_ = open_model(name)
    ids = ChatFormat(tokenizer).question_ids("the bird") + tokenizer.encode(["a dog ran over it"])[0]
    return model(torch.tensor([ids]))[0][0, -1].softmax(0)[tokenizer.backend.token_to_id("<|im_end|>")]


def test_lora_learns_to_stop_on_a_row_that_the_base_never_trained(like_qwen, monkeypatch, capsys):
    sft.main(**LORA | {"max_steps": 40})
    assert "the base has not learned <|im_end|>" in capsys.readouterr().out
    assert chance_of_stopping("out") > 0.9
    sft.main(**LORA | {"base": "out", "out": "again", "max_steps": 1})
    assert not load("again/last.pt")["lora"]["tokens"]  # a row that is trained stays

    monkeypatch.setattr(sft, "teach_end_of_turn", lambda _: None)
    sft.main(**LORA | {"max_steps": 40, "out": "frozen"})
    assert chance_of_stopping("frozen") < 0.01


def test_a_run_resumes_with_the_row_that_it_began_with_on_any_ranks(like_qwen):
    flags = LORA | {"log_every": 1, "eval_every": 2}
    sft.main(**flags | {"out": "whole"})
    sft.main(**flags | {"max_steps": 2})
    shutil.copytree("out", "two", symlinks=True)
    sft.main(**flags)
    assert untimed(read_log()) == untimed(read_log("whole"))
    Job("sft", 2, **flags | {"out": "two"}).wait()
    assert column(read_log("two"), "val_loss") == pytest.approx(column(read_log(), "val_loss"), abs=1e-4)
    assert json.loads(Path("two/settings.json").read_text())["world_size"] == 2
