"""Probes score a phrase within a sentence."""

import pytest
import torch
from transformers import AutoTokenizer

import cpt
from evals.probes import probe_scores, prompt_before, read_probes
from tests.helpers import CPU, edit_json, hf_folder, open_model, read_log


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
