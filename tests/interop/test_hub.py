"""Models that are named by their id, on a mock of the Hub."""

from tests.helpers import command, hf_folder
from tests.mock_hub import mock_hub
from tests.processes import forked


def test_hub_ids_online_and_offline():
    def ask(name, ok):
        return forked(command("sample.py", ckpt=name, prompt="the", json=1, max_new_tokens=3), ok=ok, env=env)

    hf_folder("hf", "llama")
    with mock_hub({"acme/open": "hf"}) as env:
        online = ask("acme/open", True).stdout
        assert "is gated" in ask("acme/gated", False).stderr
        assert "nor a model on the Hub" in ask("acme/typo", False).stderr
    assert ask("acme/open", True).stdout == online
    assert "is not cached and cannot be fetched" in ask("acme/other", False).stderr
