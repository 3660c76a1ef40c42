"""Token files are found, read and checked."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import core
from bench.patching import patch_everywhere
from loaders.token_files import open_tokens
from tests.helpers import prepared, prose, train
from tests.loaders.helpers import rows_of, targets_of
from tools import evaluate, prepare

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
    span = open_tokens(Path(name), "auto")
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


def test_shards_in_folders_named_for_their_split_are_found_together(tokens, capsys):
    for split in ("train", "val"):
        Path("data", split).mkdir(parents=True)
        shutil.move(tokens / f"{split}.bin", f"data/{split}/0.bin")
    train("", max_steps=1)
    assert "data: 1,100 training and 300 validation" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["data/set", "kaggle/set"])
def test_token_files_are_found_where_people_keep_them(tokens, place, monkeypatch, capsys):
    patch_everywhere("KAGGLE_INPUT", Path("kaggle"), monkeypatch.setattr)
    shutil.move(tokens, place)
    train("", max_steps=1)
    assert f"data      {place}: 1,100" in capsys.readouterr().out


def test_a_mask_is_found_under_a_capital_name(tokens):
    (tokens / "train.bin").rename(tokens / "TRAIN.BIN")
    np.zeros(1100, "u1").tofile(tokens / "TRAIN_MASK.BIN")
    with pytest.raises(core.UserError, match="mask is all 0"):
        train(tokens)


def test_token_files_from_different_tokenizers_are_refused_and_the_remedy_works(base):
    for name, words in (("en", "the cat sat"), ("de", "die Katze saß")):
        Path(f"{name}.txt").write_text(prose(200, words=words), "utf-8")
        prepare.main(data=f"{name}.txt", out=f"d/{name}", vocab_size=270)
    for name in ("en", "de"):
        shutil.copytree(f"d/{name}", f"deep/{name}/shards")
        shutil.move(f"deep/{name}/shards/tokenizer.json", f"deep/{name}")
    for mixing in (
        lambda: prepared("deep"),
        lambda: prepared("d"),
        lambda: prepared("d/en", val_data="d/de/val.bin"),
        lambda: prepared("d", tokenizer="d/en"),
        lambda: evaluate.main(ckpt=base, data="d"),
    ):
        with pytest.raises(core.UserError, match=r"different tokenizers.*tools\.prepare --tokenizer="):
            mixing()
    prepare.main(data="de.txt", out="d/de", tokenizer="d/en/tokenizer.json", overwrite=True)
    Path("d/de/tokenizer.json").write_text(json.dumps(json.loads(Path("d/de/tokenizer.json").read_bytes()), indent=1))
    assert prepared("d", epochs=1)[1].n_tokens == sum(
        path.stat().st_size // 2 for path in Path("d").glob("*/train.bin")
    )
