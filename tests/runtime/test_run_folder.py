"""A run checks its folder, and replaces nothing that is not its own."""

from pathlib import Path

import numpy as np
import pytest
import torch

import core
from tests.helpers import train
from tests.runtime.helpers import contents, crash


@pytest.mark.parametrize(
    "change", [{"n_layer": 1}, {"seed": 1}, {"seq_len": 8}, {"optimizer": "adamw"}, {"data": None}]
)
def test_a_different_run_is_refused_by_name_until_overwrite(tokens, change):
    train(tokens, max_steps=2, keep_every=2)
    before, flags = contents(), {} if "data" in change else change
    if "data" in change:
        np.fromfile(tokens / "train.bin", "<u2")[::-1].tofile(tokens / "train.bin")
    with pytest.raises(core.UserError, match=f"differs in {next(iter(change))}.*--overwrite"):
        train(tokens, max_steps=4, **flags)
    assert contents() == before
    assert len(train(tokens, max_steps=1, overwrite=True, **flags)) == 1
    assert sorted(path.name for path in Path("out").glob("*.pt")) == ["best.pt", "last.pt"]


def test_an_unwritable_out_is_found_before_step_1(tokens, at_step):
    at_step[1] = crash
    with pytest.raises(core.UserError, match="cannot write"):
        train(tokens, out=tokens / "val.bin" / "out")


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_programs_checkpoint_in_out_is_never_replaced(tokens, overwrite):
    Path("out").mkdir()
    torch.save({"model": {}}, "out/best.pt")
    with pytest.raises(core.UserError, match=r"--base=out/best\.pt and another --out"):
        train(tokens, overwrite=overwrite)
    assert list(contents()) == [Path("out/best.pt")]
