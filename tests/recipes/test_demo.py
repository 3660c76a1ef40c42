"""With no data, pretrain.py trains a demo. It never stands in the way of a real run, and is never lost to one."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

import core
import pretrain
import sample
from tests.helpers import CPU, assert_same_weights, load, prose, train
from tests.processes import Job
from training import pretrain_data

SMALL = CPU | {"max_steps": 1, "n_layer": 1, "n_embd": 32, "seq_len": 16, "vocab_size": 300, "sample_every": 0}
demo = partial(pretrain.main, **SMALL)


def small_standard_library():
    pretrain_data.sysconfig = core.Settings(get_path=lambda _: "library")


@pytest.fixture(autouse=True)
def _library(monkeypatch):
    Path("library").mkdir()
    Path("library/module.py").write_text(prose(400, seed=1), encoding="utf-8")
    monkeypatch.setattr(pretrain_data, "sysconfig", None)
    small_standard_library()


def test_two_ranks_with_no_data_leave_a_model_where_sample_py_looks(capsys):
    assert "NO DATA" in Job("pretrain", 2, small_standard_library, batch_size=32, **SMALL).wait()
    sample.main(ckpt="out/best.pt", prompt="the", max_new_tokens=3)
    assert capsys.readouterr().out.startswith("the")


def test_it_resumes_by_the_same_command_or_by_its_folder(capsys):
    demo()
    demo(max_steps=2)
    pretrain.main(out="out", max_steps=3)
    assert load()["step"] == 3 and capsys.readouterr().out.count("resuming at step") == 2


def test_a_real_run_moves_it_aside_where_it_can_be_resumed(text, capsys):
    demo(demo=True)
    assert not Path("out/best.pt").exists()
    demo(seed=1)
    expected = Path("out/best.pt").read_bytes()
    for flags in ({"dry_run": True}, {"base": "out/best.pt"}):  # Neither of these trains.
        with pytest.raises(core.UserError, match="--base lies in") if "base" in flags else nullcontext():
            pretrain.main(data=text, **CPU | flags)
        assert Path("out/best.pt").read_bytes() == expected
    train(text, max_steps=2)
    assert "is now in out/demo-2" in capsys.readouterr().out
    assert Path("out/demo-2/best.pt").read_bytes() == expected
    train(text, max_steps=2, out="elsewhere")
    assert_same_weights("out/last.pt", "elsewhere/last.pt")
    pretrain.main(out="out/demo-2", max_steps=2)
    assert [load(f"out/{name}/last.pt")["step"] for name in ("demo", "demo-2")] == [1, 2]


def test_it_leaves_a_real_run_alone(text):
    Path("data").mkdir()
    found = text.rename("data/story.txt")
    demo()
    expected = Path("out/best.pt").read_bytes()
    found.unlink()
    demo()
    assert Path("out/best.pt").read_bytes() == expected
    assert load("out/demo/best.pt")["tokenizer"]
