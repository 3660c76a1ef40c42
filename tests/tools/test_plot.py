"""tools.plot draws the logs of runs."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import core
import cpt
from tests.helpers import CPU, column, read_log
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
