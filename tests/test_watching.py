"""tools.plot, and the trackers. wandb only ever runs offline, with its own reporting off."""

import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import core
import cpt
from tests.helpers import CPU, TINY, assert_same_weights, column, load, read_log, train
from tests.processes import Job, at, signalled
from tools import plot


@pytest.fixture
def drawn(monkeypatch):
    """The panels of the last picture, by the first word of their titles."""
    panels, save = {}, Figure.savefig

    def note(figure, *arguments, **options):
        panels.clear()
        panels.update({axes.get_title().split()[0].rstrip(":"): axes for axes in figure.axes})
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", note)
    return panels


def test_a_plot_shows_what_the_logs_hold(base, text, drawn):
    Path("other$s$.txt").write_text(text.read_text().upper())
    cpt.main(base=base, data=f"{text},other$s$.txt", max_steps=4, eval_every=2, log_every=1, **CPU)
    plot.main(base.parent, "out/cpt/log.csv")
    logs = read_log(base.parent), read_log("out/cpt")
    for title, names in (("Loss", ["val_loss", "train_loss"]), ("Learning", ["lr"]), ("Tokens", ["tok_per_s"])):
        assert [list(line.get_ydata()) for line in drawn[title].lines] == [
            column(log, n) for log in logs for n in names
        ]
    story, other = drawn["Validation"].lines
    assert story.get_xydata().tolist() == [
        list(p) for p in zip([0, 2, 4], column(logs[1], "val_loss/story"), strict=True)
    ]
    assert other.get_label().endswith(r"other\$s\$")
    assert imread("plot.png").std() > 0.05

    plot.main(base.parent, x="tokens", out="pictures/one.svg")
    assert "Validation" not in drawn
    assert drawn["Loss"].lines[0].get_xdata()[-1] == 60 * 512


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_long_log_is_averaged_also_with_a_bom_and_crlf(encoding, newline, drawn):
    rows = "".join(f"{n},{n % 2}.5,nan,a note,3590\n" for n in range(800))
    Path("log.csv").write_text(f"iter,train_loss,val_loss,notes,tok_per_s\n{rows}", encoding, newline=newline)
    plot.main("log.csv")
    assert np.array_equal(drawn["Loss"].lines[1].get_ydata(), [1.0] * 400)
    assert set(drawn["Tokens"].lines[0].get_ydata()) == {3590}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, {}, "there is no log"),
        ("iter,train_loss\n", {}, "no losses yet"),
        ("iter,train_loss\n1,high\n", {}, "line 2"),
        ("text\nhello\n", {}, "no column 'iter'"),
        ("iter;train_loss\n1;2,5\n", {}, "commas between cells and decimal points"),
        ('iter,train_loss\n1,"2,5"\n', {}, "'2,5', not a number"),
        ("iter,train_loss\n1,2,5\n", {}, "line 2: more cells"),
        ('iter,train_loss\n1,"2\n', {}, "not a CSV file"),
        ("PK\x80\xff", {}, "not a CSV file in UTF-8"),
        ("iter,train_loss\n1,2\n", {"out": "log.csv"}, "no name for a picture"),
    ],
)
def test_a_mistake_in_plotting_is_explained(content, flags, message):
    if content:
        Path("log.csv").write_text(content, "latin-1")
    with pytest.raises(core.UserError, match=message):
        plot.main("log.csv", **flags)


def scalars(out, name):
    events = EventAccumulator(f"{out}/tensorboard").Reload().Scalars(name)
    return [event.step for event in events], [event.value for event in events]


def test_tensorboard_has_each_step_once_after_a_kill_and_in_a_new_folder(tokens):
    flags = {"vocab_size": 64, "max_steps": 8, "save_every": 3, "tracker": "tensorboard"}
    Job("pretrain", 2, at("stepping", 6, signalled(9)), **TINY | flags, data=tokens).wait(None)
    train(tokens, **flags)
    log = train(tokens, **flags | {"max_steps": 10, "resume_from": "out", "out": "moved"})
    for out, count in (("out", 8), ("moved", 10)):
        steps, losses = scalars(out, "train_loss")
        assert steps == list(range(1, count + 1))
        assert losses == pytest.approx(column(log, "train_loss")[:count])
    assert scalars("moved", "val_loss") == ([8, 10], pytest.approx(column(log, "val_loss")))

    train(tokens, max_steps=2, overwrite=True)
    assert not list(Path("out/tensorboard").iterdir())
    train(tokens, max_steps=2, tracker="tensorboard")  # it is finished
    assert scalars("out", "train_loss")[0] == [1, 2]


def test_wandb_gets_the_log_under_one_id_until_the_run_starts_afresh(tokens, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "FINISH_TIMEOUT": "30"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("home").resolve()))
    import wandb

    sent, log = [], wandb.Run.log

    def note(run, values, step):
        sent.append((run.id, step, values.get("train_loss")))
        log(run, values, step=step)

    monkeypatch.setattr(wandb.Run, "log", note)
    try:
        train(tokens, max_steps=2, tracker="wandb")
        train(tokens, max_steps=3)
        monkeypatch.setattr(wandb.Run, "step", 3)  # what the server would say; offline, no run is ever resumed
        losses = column(train(tokens, max_steps=4, tracker="wandb"), "train_loss")
        first = load()["resume"]["tracker_id"]
        assert [entry for entry in sent if entry[2]] == [(first, step, loss) for step, loss in enumerate(losses, 1)]
        train(tokens, max_steps=4, tracker="wandb", overwrite=True)
        assert sent[-1][0] != first
    finally:
        wandb.teardown()
    assert list(Path("out/wandb").glob(f"offline-run-*-{first}/*.wandb"))


@pytest.mark.parametrize(
    ("fault", "message"), [("missing", "the wandb extra"), ("broken", "goes on without"), ("stuck", "does not answer")]
)
def test_a_tracker_that_fails_changes_nothing(tokens, monkeypatch, capsys, fault, message):
    train(tokens, max_steps=3, out="plain")
    released = threading.Event()
    monkeypatch.setitem(sys.modules, "wandb", None)
    if fault == "broken":
        Path("out").mkdir()
        Path("out/tensorboard").touch()  # in the way of its folder
    if fault == "stuck":
        monkeypatch.setattr(core, "_TRACKER_WAIT_S", 0.1)
        monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: released.wait()))
        monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.1")  # or the run would set it for later tests
    train(tokens, max_steps=3, tracker="tensorboard" if fault == "broken" else "wandb")
    released.set()
    assert capsys.readouterr().err.count(message) == 1
    assert_same_weights("out/last.pt", "plain/last.pt")
