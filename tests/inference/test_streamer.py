"""One prompt at a time, against `core.generate`, transformers' `generate` and the engine for many prompts."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from inference import slots
from inference.backbone import Backbone
from inference.completion import Completion
from inference.engine import Streamer, complete
from inference.scheduler import Decoding
from tests.helpers import BYTES, hf_folder, lively_model, open_model

GREEDY = core.Sampler(temperature=0)
WARM = core.Sampler(1.0, top_k=0)
MODEL = lively_model(vocab_size=259)
LONG_MODEL = lively_model(vocab_size=259, seq_len=4096, n_layer=1)
ENDLESS = core.Tokenizer(BYTES.definition)
RAGGED = core.Tokenizer(BYTES.definition, extra_stop_ids=tuple(range(0, 259, 9)))  # A ninth of all tokens stop.


def streamer_for(model=MODEL, tokenizer=ENDLESS, **options):
    return Streamer(model, tokenizer, Decoding(**{"sampler": GREEDY, "max_new_tokens": 6} | options))


def reference(prompt, model=MODEL, tokenizer=ENDLESS, sampler=GREEDY, n_tokens=6):
    return [token for (token,) in core.generate(model, tokenizer, [prompt], n_tokens, sampler)]


def chat(streamer, turns):
    """Yields each prompt and its response. A turn keeps so many tokens of the text before, and adds its own."""
    text = []
    for n_kept, added in turns:
        prompt = text[:n_kept] + added
        response = streamer.complete(prompt)[0].ids
        yield prompt, response
        text = prompt + response


@pytest.fixture
def widths(monkeypatch):
    """Collects how many tokens each forward pass of our model reads."""
    seen = []
    hidden = Backbone.hidden

    def counted(self, ids, *rest):
        seen.append(ids.size(1))
        return hidden(self, ids, *rest)

    monkeypatch.setattr(Backbone, "hidden", counted)
    return seen


@given(
    st.lists(st.tuples(st.integers(0, 60), st.lists(st.integers(1, 2), min_size=1, max_size=12)), max_size=5),
    st.integers(1, 14),
    st.sampled_from([1.0, 1.5]),
)
def test_each_turn_has_the_greedy_ids_of_the_reference_also_past_the_context(turns, n_tokens, penalty):
    sampler = core.Sampler(temperature=0, repetition_penalty=penalty)
    streamer = streamer_for(MODEL, RAGGED, sampler=sampler, max_new_tokens=n_tokens)
    for prompt, response in chat(streamer, turns):
        assert response == reference(prompt, MODEL, RAGGED, sampler, n_tokens)


def test_only_what_the_cache_lacks_is_read(widths):
    streamer = streamer_for(max_new_tokens=3)

    def n_read(prompt):
        widths.clear()
        (sample,) = streamer.complete(prompt)
        assert sample.ids == reference(prompt, n_tokens=3)
        return widths[0], prompt + sample.ids

    system = [1, 2, 3, 4]
    _, text = n_read([*system, 10, 11])
    assert widths == [6, 1, 1]  # The prompt's own pass gives the first token.
    n_tokens, text = n_read([*text, 20, 21])
    assert n_tokens == 3  # The response's last token was not read either.
    assert n_read([*system, *text[9:], 30])[0] == 6  # The first turn is dropped.
    assert n_read([*system, 40])[0] == 1  # The chat starts over.
    assert n_read([*system, 40])[0] == 1
    _, text = n_read(list(range(50, 82)))
    assert widths[:2] == [32, 23]  # The context is full, so its last three quarters are read anew.
    assert n_read([*text[9:], 60])[0] == 2


@pytest.mark.parametrize("stop", [(), ("a", "e", "1")])
@pytest.mark.parametrize("num_samples", [1, 3])
def test_prompts_get_the_samples_that_they_would_get_in_a_batch(num_samples, stop):
    prompts = [[5, 6, 7], [5, 6, 7], list(range(20, 50)), [9]]
    decoding = Decoding(sampler=WARM, max_new_tokens=20, num_samples=num_samples, stop=stop)
    streamer = Streamer(MODEL, RAGGED, decoding)
    for prompt, expected in zip(prompts, complete(MODEL, RAGGED, prompts, decoding), strict=True):
        pieces = []
        got = streamer.complete(prompt, pieces.append)
        assert "".join(pieces) == got[0].text
        for sample, batched in zip(got, expected, strict=True):
            assert sample == batched._replace(log_probs=pytest.approx(batched.log_probs, abs=1e-4))


def test_text_is_shown_after_each_token_unless_it_may_be_a_stop_string(widths, monkeypatch):
    script = iter(BYTES.encode(["aébcbd."])[0])
    monkeypatch.setattr(slots, "choose_tokens", lambda *_: torch.tensor([[next(script)]]))
    shown = []
    streamer = streamer_for(max_new_tokens=20, stop=["bd"])
    streamer.complete([5], lambda piece: shown.append((len(widths), piece)))
    assert shown == [(1, "a"), (3, "é"), (5, "bc")]
    assert len(widths) == 7


def test_no_tokens():
    assert streamer_for(max_new_tokens=0).complete([5]) == [Completion([], [], "", "length")]


def test_the_cache_has_one_row_and_grows_with_the_text():
    streamer = streamer_for(LONG_MODEL, RAGGED, max_new_tokens=4000)
    streamer.complete([5])
    bytes_per_token = 2 * 2 * 8 * 4  # keys and values, KV, D, bytes
    assert streamer._slots._decoder.n_bytes == 256 * bytes_per_token


TURNS = [(0, [1, 2, 3]), (99, [4]), (2, [5] * 252), (999, [6]), (0, [7])]  # The third response passes 256 tokens.


def test_a_graph_is_captured_once_for_each_size_of_the_cache(monkeypatch):
    def warm_up(step, *_):
        step()
        return step

    monkeypatch.setattr(slots, "_has_graphs", lambda _: True)
    monkeypatch.setattr(slots, "GraphPool", Mock())
    capture = Mock(side_effect=warm_up)
    monkeypatch.setattr(slots, "as_cuda_graph", capture)
    turns = list(chat(streamer_for(LONG_MODEL), TURNS))
    assert capture.call_count == 2
    for prompt, response in turns:
        assert response == reference(prompt, LONG_MODEL)


def test_the_step_is_compiled_once_for_each_size_of_the_cache(monkeypatch):
    backend = Mock(side_effect=lambda graph, _inputs: graph.forward)
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda step, **options: real(step, backend=lambda *a: backend(*a), **options))
    torch.compiler.reset()
    counts = []
    for prompt, response in chat(streamer_for(LONG_MODEL, compiled=True), TURNS):
        assert response == reference(prompt, LONG_MODEL)
        counts.append(backend.call_count)
    assert counts == [1, 1, 2, 2, 2]


def test_a_stream_continues_if_compiling_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", Mock(side_effect=RuntimeError("no compiler")))
    for prompt, response in chat(streamer_for(compiled=True), TURNS[:2]):
        assert response == reference(prompt)
    assert capsys.readouterr().err.count("sampling runs without") == 1


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("llama", {}),  # It is loaded as our own model.
        ("gpt2", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 12}),
        ("bloom", {}),  # This and the next decode with their own caches.
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_chat_with_a_model_of_transformers_gives_the_ids_of_its_own_generate(family, shape, capsys):
    theirs = hf_folder("hf", family, **shape)
    loaded = open_model("hf")
    streamer = streamer_for(loaded.model, core.Tokenizer(loaded.tokenizer.definition))
    turns = [(0, [5, 6, 7]), (99, [8, 9, 10, 11]), (99, [12, 13]), (4, [14, 15]), (0, [5])]
    for prompt, response in chat(streamer, turns):
        expected = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=6, eos_token_id=None)
        assert prompt + response == expected[0].tolist()
    assert "take turns" not in capsys.readouterr().err


def test_a_model_with_its_own_cache_reads_only_new_turns_and_decodes_samples_together():
    hf_folder("hf", "bloom")
    model = open_model("hf").model
    model.context = 16
    decoding = Decoding(sampler=core.Sampler(9.0, top_k=0), max_new_tokens=20, num_samples=6)
    expected = [sample.ids for sample in next(complete(model, RAGGED, [[5, 6]], decoding))]
    lengths = set(map(len, expected))
    assert len(lengths) > 2 and max(lengths) > model.context
    sampling = Streamer(model, RAGGED, decoding)
    chatting = streamer_for(model)
    shapes = []
    model.module.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    assert [sample.ids for sample in sampling.complete([5, 6])] == expected
    assert len(shapes) == max(lengths)
    shapes.clear()
    list(chat(chatting, [(0, [5, 6]), (99, [7])]))
    assert shapes[6] == (1, 2)
