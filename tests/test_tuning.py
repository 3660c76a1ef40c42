"""cpt.py and finetune_mix.py, end to end."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import core
import cpt
import finetune_mix
from evals.probes import probe_scores, prompt_before, read_probes
from tests.helpers import (
    CPU,
    ROOT,
    assert_same_weights,
    column,
    edit_json,
    hf_folder,
    load,
    open_model,
    prose,
    read_log,
    write_jsonl,
)
from tests.mock_hub import mock_hub, write_repository
from tests.processes import forked

PROBES = """year,sentence,phrase,weight
2020,the cat sat on the mat,the mat,3
2020,a dog,ran under,
2024,the bird flew,bird,1
"""


def documents(count, seed=0, **words):
    return [{"text": text} for text in prose(count, seed, **words).split("\n\n")[:-1]]


@pytest.fixture
def corpus():
    write_jsonl("corpus/news/part-0.jsonl", documents(150, words="zip zap 12 77 qq xyx"))
    write_jsonl("corpus/fineweb_edu_replay/part-0.jsonl", documents(300, seed=1))
    Path("probes.csv").write_text(PROBES)
    return Path("corpus")


def resolved(out):
    return json.loads(Path(out, "settings.json").read_text())


def test_the_new_loss_falls_and_replay_forgets_less(base, corpus, capsys):
    flags = CPU | {"base": base, "data": corpus, "max_steps": 30, "lr": 5e-3, "replay_sources": "fineweb_edu_replay"}
    forgotten = []
    for weight in (0, 0.5):
        cpt.main(out=f"out{weight}", mix=f"news={1 - weight},fineweb_edu_replay={weight}", **flags)
        new, old, mean = (column(read_log(f"out{weight}"), f"val_loss{name}") for name in ("/new", "/replay", ""))
        assert new[-1] < new[0] - 0.5
        assert mean[-1] == pytest.approx((1 - weight) * new[-1] + weight * old[-1], abs=1e-5)
        assert f"{new[0]:.4f} {new[-1]:>9.4f}" in capsys.readouterr().out
        forgotten.append(old[-1] - old[0])
    assert forgotten[1] < forgotten[0] / 2
    assert (resolved("out0")["optimizer"], list(Path("out0").glob("step-*"))) == ("muon", [])


def test_a_bare_command_chains_from_out_best_pt_and_best_on_decides(base, corpus):
    shutil.copytree(base.parent, "out")
    cpt.main(data=corpus, best_on="news", **CPU)
    log = read_log("out/cpt")
    assert column(log, "val_loss") == column(log, "val_loss/news")
    assert (log[0]["iter"], resolved("out/cpt")["epochs"]) == ("0", 3)


LONG_LINE = (
    "--mode cpt --base hf --out run --corpus corpus --mix news=0.7,fineweb_edu_replay=0.3 --tokens 1.28e3 --seq 64 "
    "--micro-bs 2 --global-tokens 256 --lr 1e-4 --warmup 2 --wd 0.1 --save-every 2 --eval-every 2 --val-docs 4 "
    "--probes probes.csv --epsilon -11.51 --doc-mask --ckpt --rep-penalty 1.2 --seed 1337 --device cpu --resume"
)


@pytest.mark.parametrize("family", ["llama", "sn38-nanochrono"])
def test_an_older_command_line_works_and_its_folders_are_submissions(corpus, family, capsys):
    hf_folder("hf", family)
    cpt.main(**core.parse_flags(LONG_LINE.split())[1], keep_last=2, cutoff_year=2022)
    got = resolved("run")
    assert (got["mix_by"], got["replay_sources"], got["optimizer"]) == ("documents", "fineweb_edu_replay", "adamw")
    assert (got["grad_accum_steps"], got["activation_checkpointing"], got["warmup_steps"]) == (2, True, 2)
    assert [path.name for path in sorted(Path("run").glob("step-*"))] == ["step-000004", "step-000005"]
    assert os.readlink("run/latest") == "step-000005"
    model = AutoModelForCausalLM.from_pretrained("run/latest", dtype="auto")
    assert (model.dtype, model.config.model_type) == (torch.bfloat16, family)
    generation = json.loads(Path("run/latest/generation_config.json").read_text())
    sn38 = {"do_sample": False, "max_new_tokens": 100} if family.startswith("sn38-") else {}
    assert ({"repetition_penalty": 1.2} | sn38).items() <= generation.items()
    assert ("max_new_tokens" in generation) == bool(sn38)
    assert len(column(read_log("run"), "probes/median")) == 4
    assert "gates: up to 2022 (at least 70%) 0% known, FAIL" in capsys.readouterr().out


def test_exporting_at_every_step_does_not_change_the_run(corpus):
    hf_folder("hf", "llama")
    for out, export in (("often", True), ("never", False)):
        cpt.main(base="hf", data=corpus, out=out, export_hf=export, save_every=1, max_steps=3, **CPU)
    assert_same_weights("often/last.pt", "never/last.pt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mode": "sft"}, r"run sft\.py"),
        ({"max_params": 1000}, "above --max_params"),
        ({"replay_sources": "wbe"}, "--replay_sources names 'wbe'"),
        ({"best_on": "wbe"}, "--best_on names 'wbe'"),
        ({"resume": "./otu/last.pt"}, "--resume_from: there is no"),
        ({"data": ""}, "--data"),
        ({"data": "corpus/nwes"}, "no file or folder"),
        ({"probes": "corpus/news/part-0.jsonl"}, "probes need the columns"),
    ],
)
def test_mistakes_are_refused_before_training(base, corpus, flags, message):
    with pytest.raises(core.UserError, match=message):
        cpt.main(**{"base": base, "data": corpus} | flags)
    assert not list(Path().rglob("*.pt"))


def test_a_dry_run_needs_no_weights_or_gpu_and_its_cache_serves_the_real_run(corpus, capsys):
    hf_folder("hf", "llama")
    os.rename("hf/model.safetensors", "weights")
    cpt.main(
        base="hf",
        data=corpus,
        mix="news=1,fineweb_edu_replay=1",
        tokens=1e5,
        dry_run=True,
        device="cuda",
        cache_dir="home",
    )
    printed = capsys.readouterr()
    assert printed.out.count("50.0%") + printed.out.count("49.9%") + printed.out.count("50.1%") == 2
    assert "news is repeated" in printed.err
    assert not Path("out").exists()
    os.rename("weights", "hf/model.safetensors")
    before = sorted(Path(shutil.move("home", "box")).iterdir())
    cpt.main(base="hf", data=shutil.move(corpus, "elsewhere"), max_steps=1, cache_dir="box", **CPU)
    assert sorted(Path("box").iterdir()) == before


@pytest.mark.parametrize(
    ("sentence", "phrase", "prompt"),
    [
        ("The US voted in August", "US", "The"),
        ("The us and the US used it", "us", "The us and the"),
        ("İİİ went to Paris", "PARIS", "İİİ went to"),
        ("New vaccines came", "vaccine", "New"),
        ("It cost $5 (net)", "$5 (net)", "It cost"),
        ("首都は東京です", "東京", "首都は"),
        ("It was August", "US", None),
    ],
)
def test_a_probes_phrase_is_found_in_the_right_place(sentence, phrase, prompt):
    assert prompt_before(sentence, phrase) == prompt


def test_probe_scores_equal_a_direct_computation_in_transformers(corpus, capsys):
    reference = hf_folder("hf", "llama")
    edit_json("hf/tokenizer_config.json", bos_token="<|im_start|>", tokenizer_class="PreTrainedTokenizerFast")
    theirs, expected = AutoTokenizer.from_pretrained("hf"), []
    for prompt, phrase in (("the cat sat on", " the mat"), ("a dog", " ran under"), ("the", " bird")):
        ids, score = [1, *theirs(prompt).input_ids], 0.0
        for token in theirs(phrase).input_ids:
            score += (reference(torch.tensor([ids])).logits[0, -1].softmax(-1)[token] + 1e-10).log().item()
            ids.append(token)
        expected.append(score)
    assert probe_scores(*open_model("hf")[:2], read_probes("probes.csv")) == pytest.approx(expected, abs=1e-4)
    assert "'ran under', the phrase is not in the sentence" in capsys.readouterr().err

    middle = sorted(expected)[1]
    cpt.main(base="hf", data=corpus, probes="probes.csv", epsilon=middle - 0.01, max_steps=1, **CPU)
    first, known = read_log("out/cpt")[0], sum(w for w, s in zip((3, 1, 1), expected, strict=True) if s >= middle) / 5
    assert (float(first["probes/known"]), float(first["probes/median"])) == pytest.approx((known, middle), abs=1e-3)


@pytest.fixture
def mix_file(corpus, text):
    write_jsonl("math.jsonl", [{"question": f"{n} + {n}?", "answer": f"It is {2 * n}, of course."} for n in range(90)])
    entries = [
        {"path": "math.jsonl", "weight": 2},
        {"path": "corpus/news", "template": "News:\n{text}"},
        {"path": str(text), "name": "tale"},
    ]
    Path("mix.json").write_text(json.dumps(entries))
    return "mix.json"


def test_rounds_share_one_schedule_and_each_ends_in_an_evaluation_and_a_model(base, mix_file):
    finetune_mix.main(base=base, sources=mix_file, rounds=3, steps_per_round=4, log_every=1, **CPU)
    log = read_log("out/mix")
    assert [row["iter"] for row in log if row["val_loss/math"] and row["val_loss/tale"]] == ["0", "4", "8", "12"]
    assert column(log, "lr") == sorted(column(log, "lr"), reverse=True)
    assert [load(f"out/mix/model_round_0{number}.pt")["step"] for number in (1, 2, 3)] == [4, 8, 12]


def test_a_longer_budget_adds_rounds_and_replaces_none_that_was_whole(base, mix_file):
    for steps in (20, 25):
        finetune_mix.main(base=base, sources=mix_file, max_steps=steps, **CPU)
    assert [load(path)["step"] for path in sorted(Path("out/mix").glob("model_round_*"))] == [*range(2, 25, 2), 25]


def test_a_signal_also_writes_a_step_folder(base, corpus, monkeypatch):
    monkeypatch.setattr(core.Run, "due", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(core.UserError, match="saved at step 2"):
        cpt.main(base=base, data=corpus, export_hf=True, **CPU)
    assert os.readlink("out/cpt/latest") == "step-000002"


IMPATIENT = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import core, datasets, finetune_mix, loaders.hf_datasets
datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
datasets.config.STREAMING_READ_RETRY_INTERVAL = datasets.config.STREAMING_OPEN_RETRY_INTERVAL = 0
loaders.hf_datasets._RETRY_WAITS_S = (0,) * 5
sys.modules["huggingface_hub.utils._http"].time = type("time", (), {{"sleep": lambda _: None}})
core.run_script(finetune_mix.main)
"""


def test_the_default_mix_from_a_hub_whose_connection_drops_and_then_from_the_cache_alone(base):
    pairs = [{"prompt": f"Say {n}", "completion": f"print({n})"} for n in range(60)]
    problems = [{"title": f"T{n}", "prompt": "Solve it.", "language": ["python", "cpp"][n % 2]} for n in range(80)]
    shards = {f"train-0000{n}": [{"text": f"Article {n}.{i} is about this."} for i in range(100)] for n in range(3)}
    repositories = {
        "HuggingFaceH4/CodeAlpaca_20K": write_repository(
            "alpaca", "default", {"train-0": pairs[:50], "test-0": pairs[50:]}
        ),
        "open-r1/codeforces": write_repository("forces", "verifiable-prompts", {"train-0": problems}),
        "wikimedia/wikipedia": write_repository("wiki", "20231101.ar", shards),
    }
    script, drops = [sys.executable, "-c", IMPATIENT, f"--base={base}", "--max_steps=2", "--device=cpu"], [True] * 14

    def should_drop(file):
        return file.name == "train-00001.parquet" and drops and drops.pop()

    with mock_hub(repositories, should_drop) as env:
        done = forked(script, env=env)
    lines = {line.split()[0]: line.split()[1:] for line in reversed(done.stdout.splitlines())}
    assert not drops
    assert "trying again" in done.stderr
    assert [(lines[name][0], lines[name][2]) for name in ("CodeAlpaca", "codeforces", "wikipedia")] == [
        ("50", "10"),
        ("36", "4"),
        ("270", "30"),
    ]
    assert "40 dropped: filtered out" in done.stdout
    assert column(read_log("out/mix"), "val_loss") == column(read_log("out/mix"), "val_loss/CodeAlpaca")

    forked([*script, "--overwrite"], env=env)
    assert "the Hub cannot be reached" in forked([*script, "--out=uncached"], env=env, ok=False).stderr
