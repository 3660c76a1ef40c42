import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
import pretrain
from tests.helpers import ROOT, TINY, load, prepared, run, small_tokenizer, train, train_config

NARROW, WIDE = [0, 300, 65535, 7], [65535, 65536, 128000, 7]


def write_llmc(path, ids, magic, version, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())


def write_megatron(path, ids, code, dtype):
    np.array(ids, dtype).tofile(path)
    path.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([code]))


@pytest.mark.parametrize(
    ("name", "ids", "write"),
    [
        ("a.bin", NARROW, lambda path, ids: np.array(ids, "<u2").tofile(path)),
        ("a.bin", WIDE, lambda path, ids: np.array(ids, "<u4").tofile(path)),
        ("a.bin", [1, 2, 3, 4], lambda path, ids: np.array(ids, "<i4").tofile(path)),
        ("a.bin", NARROW, lambda path, ids: write_llmc(path, ids, 20240520, 1, "<u2")),
        ("a.bin", WIDE, lambda path, ids: write_llmc(path, ids, 20240801, 7, "<u4")),
        ("a.npy", WIDE, lambda path, ids: np.save(path, np.array(ids, "i8"))),
        ("a.npy", NARROW, lambda path, ids: np.save(path, np.array(ids, ">u2"))),
        ("a.bin", [1, 0, 2, 0], lambda path, ids: write_megatron(path, ids, 8, "<u2")),
        ("a.bin", WIDE, lambda path, ids: write_megatron(path, ids, 4, "<i4")),
    ],
)
def test_every_kind_of_token_file_round_trips(name, ids, write):
    write(Path(name), ids)
    span = pretrain.open_tokens(Path(name), "auto")
    assert (span.ids().tolist(), span.cut(1, 3).ids().tolist()) == (ids, ids[1:3])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", {}, "is empty"),
        (np.arange(99, dtype="<u2").tobytes() + b"x", {}, "cut short"),
        (np.arange(60, dtype="<u4").tobytes(), {"token_dtype": "uint16"}, "holds 32-bit ids"),
        (np.arange(60, dtype="<u2").tobytes(), {"token_dtype": "int32"}, "holds 16-bit ids"),
        (np.ones(60, dtype="<u2").tobytes(), {}, "--token_dtype"),
        (np.arange(70, dtype="<u2").tobytes(), {}, r"train\.bin holds the id 69"),
        (np.arange(20, 30, dtype="<u2").tobytes(), {}, "less than one row"),
        (np.array([20240520, 1, 999] + [0] * 300, "<i4").tobytes(), {}, "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_refused_before_anything_is_written(tokens, content, flags, message):
    (tokens / "train.bin").write_bytes(content)
    with pytest.raises(core.UserError, match=message):
        train(tokens, **flags)
    assert not Path("out").exists()


def numbered(folder, sizes):
    """Files in which each token is its own number."""
    files = np.split(np.arange(sum(sizes), dtype="<u4"), np.cumsum(sizes)[:-1])
    for number, ids in enumerate(files):
        ids.tofile(Path(folder, f"{number}.bin"))
    return [core.Span(Path(folder, f"{number}.bin"), "<u4", 0, size) for number, size in enumerate(sizes)]


def targets_of(rows, numbers=None):
    targets = np.concatenate([rows[number].targets for number in numbers or range(len(rows))])
    return targets[targets != core.IGNORE].tolist()


@given(st.lists(st.integers(2, 90), min_size=1, max_size=5), st.integers(1, 20), st.integers(0, 3))
def test_each_token_is_a_target_once_in_every_epoch(sizes, seq_len, epoch):
    with tempfile.TemporaryDirectory() as folder:
        rows = core.Windows(numbered(folder, sizes), seq_len, 1000, seed=5)
        assert sorted(targets_of(rows, range(epoch * len(rows), (epoch + 1) * len(rows)))) == list(range(1, sum(sizes)))
        assert all(row.inputs[0] + 1 == row.targets[0] for row in map(rows.__getitem__, range(len(rows))))


def test_the_order_is_shuffled_anew_by_epoch_and_seed():
    orders = [
        [core.shuffled(n + 500 * epoch, 500, seed) for n in range(500)] for epoch, seed in ((0, 0), (1, 0), (0, 1))
    ]
    assert np.abs(np.corrcoef([*orders, range(500)]) - np.eye(4)).max() < 0.15


@pytest.mark.parametrize("n_ranks", [1, 2, 3])
@pytest.mark.parametrize("sizes", [[200], [50, 7, 143], [40] * 5])
def test_the_ranks_together_see_each_row_once(sizes, n_ranks, monkeypatch):
    rows, seen = core.Windows(numbered(".", sizes), 8, 1000), []
    monkeypatch.setenv("WORLD_SIZE", str(n_ranks))
    for rank in range(n_ranks):
        monkeypatch.setenv("RANK", str(rank))
        config = train_config(seq_len=8, global_tokens=88, epochs=1, max_steps=None)
        plan = core.plan_batches(config, len(rows), n_ranks, 2, core.TrainState())
        assert plan.step_rows == 11
        for step in range(plan.steps):
            for batch in core.micro_batches(rows, plan.rows_from(step * plan.step_rows), plan, torch.device("cpu")):
                seen += batch.targets.flatten()[batch.target_index].tolist()
    assert sorted(seen) == list(range(1, 200))


@given(st.lists(st.integers(100, 99_999), min_size=1, max_size=4))
def test_held_out_blocks_are_a_twentieth_and_spread_out_and_not_trained_on(sizes):
    with tempfile.TemporaryDirectory() as folder:
        training, held = (np.concatenate([s.ids() for s in side]) for side in core.hold_out(numbered(folder, sizes)))
    assert np.array_equal(np.sort(np.concatenate([training, held])), np.arange(sum(sizes)))
    assert len(held) == pytest.approx(sum(sizes) / 20, rel=0.3)
    assert held.min() < 0.3 * sum(sizes) < 0.7 * sum(sizes) < held.max()


def test_stride_overlaps_windows():
    rows = core.Windows(numbered(".", [17]), 8, 100, stride=4)
    assert sorted(rows[number].inputs[0] for number in range(len(rows))) == [0, 4, 8]


def rows_of(data):
    return prepared(data, **TINY | {"seq_len": 8, "global_tokens": 8, "vocab_size": 1000})[1:]


@pytest.mark.parametrize("data", ["dev", "dev/*.bin", "dev/x_?.bin"])
def test_validation_test_and_mask_files_are_not_shards(data):
    Path("dev").mkdir()
    for name, first in (("x_1", 100), ("x_2", 200), ("x_val_0", 300), ("x_test", 400)):
        np.arange(first, first + 20, dtype="<u2").tofile(f"dev/{name}.bin")
    (np.arange(20) % 2).astype("u1").tofile("dev/x_2_mask.bin")
    training, held = rows_of(data)
    assert sorted(targets_of(training)) == [*range(101, 120), *range(201, 220, 2)]
    assert sorted(targets_of(held)) == list(range(301, 320))


@pytest.mark.parametrize(("size", "message"), [(300, "validation data has no targets"), (7, "7 entries for 300")])
def test_a_bad_mask_is_refused(tokens, size, message):
    (tokens / "val_mask.bin").write_bytes(bytes(size))
    with pytest.raises(core.UserError, match=message):
        train(tokens)


@pytest.mark.parametrize(("name", "is_target"), [("<pad>", False), ("<other>", True)])
def test_pad_is_never_a_target_and_eos_always_is(tokens, name, is_target):
    (tokens / "tokenizer.json").write_text(small_tokenizer(".").definition.replace("<|im_start|>", name), "utf-8")
    targets = targets_of(rows_of(tokens)[0])
    assert (0 in targets, 1 in targets) == (True, is_target)


def test_two_files_and_token_files_are_enough_and_only_torch_and_numpy_are_imported(tokens):
    for name in ("core.py", "pretrain.py"):
        shutil.copy(ROOT / name, tokens)
    blocked = "import runpy, sys; sys.modules.update(dict.fromkeys(['tokenizers', 'tqdm', 'datasets', 'safetensors']))"
    script = f"{blocked}; runpy.run_path('pretrain.py', run_name='__main__')"
    done = run([sys.executable, "-c", script, "--max_steps=2", *(f"--{k}={v}" for k, v in TINY.items())], cwd=tokens)
    assert "1,100 training and 300 validation tokens" in done.stdout
    assert load(tokens / "out/best.pt")["config"]["vocab_size"] == 32768


def test_shards_in_folders_named_for_their_split_are_found_together(tokens, capsys):
    for split in ("train", "val"):
        Path("data", split).mkdir(parents=True)
        shutil.move(tokens / f"{split}.bin", f"data/{split}/0.bin")
    train("", max_steps=1)
    assert "data: 1,100 training and 300 validation" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["data/set", "kaggle/set"])
def test_token_files_are_found_where_people_keep_them(tokens, place, monkeypatch, capsys):
    monkeypatch.setattr(core, "KAGGLE_INPUT", Path("kaggle"))
    shutil.move(tokens, place)
    train("", max_steps=1)
    assert f"data      {place}: 1,100" in capsys.readouterr().out


def test_the_order_is_the_one_that_stored_runs_were_given():
    assert [core.shuffled(number, 1000, 1337) for number in (0, 1, 999, 1000)] == [95, 606, 583, 138]
    assert core.shuffled(12345, 10**7, 0) == 7374689


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.lists(st.integers(0, 500), max_size=9))
def test_rows_that_are_read_together_are_windows_of_the_tokens(sizes, numbers):
    with tempfile.TemporaryDirectory() as folder:
        rows = core.Windows(numbered(folder, sizes), 8, 1000, seed=3)
        together = core.read_rows(rows, numbers)
    for number, row in zip(numbers, together, strict=True):
        window = np.arange(sum(sizes))[8 * core.shuffled(number, len(rows), 3) :][:9].tolist()
        assert row.inputs.tolist() == window[:-1] + [0] * (9 - len(window))
        assert row.targets.tolist() == window[1:] + [core.IGNORE] * (9 - len(window))
