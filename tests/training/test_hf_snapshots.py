"""The Hugging Face folders that a run exports as it trains."""

import os
import signal
from pathlib import Path

import pytest

import core
import cpt
from tests.helpers import CPU, assert_same_weights, hf_folder


def test_exporting_at_every_step_does_not_change_the_run(corpus):
    hf_folder("hf", "llama")
    for out, export in (("often", True), ("never", False)):
        cpt.main(base="hf", data=corpus, out=out, export_hf=export, save_every=1, max_steps=3, **CPU)
    assert_same_weights("often/last.pt", "never/last.pt")


def test_a_signal_also_writes_a_step_folder(base, corpus, monkeypatch):
    monkeypatch.setattr(core.Run, "due", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(core.UserError, match="saved at step 2"):
        cpt.main(base=base, data=corpus, export_hf=True, **CPU)
    assert os.readlink("out/cpt/latest") == "step-000002"


@pytest.mark.parametrize("has_record", [True, False])
def test_pruning_and_overwriting_delete_only_what_the_run_wrote(base, text, has_record):
    flags = CPU | {"base": base, "data": text, "out": "out", "export_hf": True, "save_every": 1, "keep_last": 2}
    flags |= {"seq_len": 16, "global_tokens": 16, "eval_tokens": 16, "sample_every": 0}
    cpt.main(**flags, max_steps=2)
    mine = [Path("out/step-000001/scores.json"), Path("out/step-000002/mine/notes.txt")]
    if has_record:
        mine.append(Path("out/step-000002/generation_config.json"))
    else:
        Path("out/step-000001/.stockpot.json").unlink()
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")

    for more, with_models in (({"max_steps": 5}, [4, 5]), ({"max_steps": 2, "overwrite": True}, [1, 2])):
        cpt.main(**flags, **more)
        assert sorted(int(path.parent.name[5:]) for path in Path("out").glob("step-*/config.json")) == with_models
        assert len(list(Path("out").glob("step-*/*.safetensors"))) == 2
        assert [path.read_text() for path in mine] == ["{}"] * len(mine)
        assert not Path("out/step-000003").exists()


def test_a_users_file_in_the_way_of_a_step_folder_stops_the_run_only_at_its_end(base, text, capsys):
    flags = CPU | {"base": base, "data": text, "out": "out", "export_hf": True, "save_every": 1, "max_steps": 3}
    flags |= {"seq_len": 16, "global_tokens": 16, "eval_tokens": 16, "sample_every": 0}
    mine = [Path("out/step-000001/config.json"), Path("out/step-000003/config.json")]
    for path in mine:
        path.parent.mkdir(parents=True)
        path.write_text("{}")
        path.with_name(".stockpot.json").write_text('{"config.json": "before the edit"}')
    with pytest.raises(core.UserError, match=r"step-000003/config\.json has been edited"):
        cpt.main(**flags)
    assert "goes on without this step folder" in capsys.readouterr().err
    assert [path.read_text() for path in mine] == ["{}", "{}"] and os.readlink("out/latest") == "step-000002"
    mine[1].unlink()
    cpt.main(**flags)
    assert os.readlink("out/latest") == "step-000003"
