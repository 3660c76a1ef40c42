"""The SN38 trainer's command line and submissions."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import cpt
from runtime.flags import parse_flags
from tests.helpers import column, hf_folder, read_log, resolved

LONG_LINE = (
    "--mode cpt --base hf --out run --corpus corpus --mix news=0.7,fineweb_edu_replay=0.3 --tokens 1.28e3 --seq 64 "
    "--micro-bs 2 --global-tokens 256 --lr 1e-4 --warmup 2 --wd 0.1 --save-every 2 --eval-every 2 --val-docs 4 "
    "--probes probes.csv --epsilon -11.51 --doc-mask --ckpt --rep-penalty 1.2 --seed 1337 --device cpu --resume"
)


@pytest.mark.parametrize("family", ["llama", "sn38-nanochrono"])
def test_an_older_command_line_works_and_its_folders_are_submissions(corpus, family, capsys):
    hf_folder("hf", family)
    cpt.main(**parse_flags(LONG_LINE.split())[1], keep_last=2, cutoff_year=2022)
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
