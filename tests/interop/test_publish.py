"""Uploading an export. Only a Hub on loopback is used."""

import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from transformers import AutoModelForCausalLM

import core
from tests.helpers import assert_same_logits, hf_folder, open_model, some_ids
from tests.mock_hub import mock_hub
from tools import export


@contextmanager
def hub_in_this_process(repositories, **options):
    """huggingface_hub reads its environment on import, so its constants are set instead."""
    lookup = socket.getaddrinfo

    def only_loopback(host, *arguments, **keywords):
        assert host == "127.0.0.1"
        return lookup(host, *arguments, **keywords)

    with mock_hub(repositories, **options) as env, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, env["HF_ENDPOINT"])
        values = {"ENDPOINT": env["HF_ENDPOINT"], "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        values |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (values | {"HF_HUB_CACHE": env["HF_HOME"], "HF_TOKEN_PATH": "no_token"}).items():
            patch.setattr(constants, name, value)
        patch.setenv("HF_TOKEN", "hf_writes")
        yield patch


def push(**flags):
    export.main(**{"ckpt": "hf", "out": "exported", "dtype": "f32", "push_to_hub": "me/tiny"} | flags)


def test_an_upload_is_private_and_loads_back_with_the_same_logits(capsys):
    reference, ids = hf_folder("hf", "llama"), some_ids(2, 9)
    with hub_in_this_process({}):
        push()
        assert "Created me/tiny as a private repository" in capsys.readouterr().out
        push(ckpt="me/tiny", out="again.gguf", push_to_hub="me/gguf")
        snapshot = snapshot_download("me/tiny")
    assert Path("hub/me/tiny/.private").exists()
    assert 'from_pretrained("me/tiny")' in Path("hub/me/tiny/README.md").read_text()
    assert Path("hub/me/gguf/again.gguf").read_bytes() == Path("again.gguf").read_bytes()
    with torch.no_grad():
        assert_same_logits(AutoModelForCausalLM.from_pretrained(snapshot)(ids).logits, reference(ids).logits)


def test_a_repository_that_exists_keeps_its_visibility_and_the_users_card(capsys):
    hf_folder("hf", "llama")
    Path("theirs").mkdir()
    for name in ("README.md", "chat_template.jinja"):
        Path("theirs", name).write_text("mine")
    with hub_in_this_process({"me/tiny": "theirs"}):
        push()
    said = "".join(capsys.readouterr())
    assert "PUBLIC" in said and "still has chat_template.jinja" in said and "Created" not in said
    assert Path("theirs/README.md").read_text() == "mine" and Path("theirs/model.safetensors").exists()


@pytest.mark.parametrize(
    ("token", "repository", "message"),
    [
        ("hf_writes", "tiny", "user/name"),
        ("hf_writes", "me/a..b", "not a repository's name"),
        ("hf_writes", "you/tiny", "begin --push_to_hub with me/"),
        ("", "me/tiny", "there is none"),
        ("hf_expired", "me/tiny", "refuses the token"),
        ("hf_reads", "me/tiny", "may only read"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_model_is_looked_for(token, repository, message):
    with hub_in_this_process({}) as patch, pytest.raises(core.UserError, match=message):
        patch.setenv("HF_TOKEN", token)
        push(push_to_hub=repository)


def test_a_push_that_fails_leaves_the_export():
    hf_folder("hf", "llama")
    hub = hub_in_this_process({}, failure=lambda path: 400 * ("/commit/" in path))
    with hub, pytest.raises(core.UserError, match=r"cannot push.*The export stays in exported"):
        push()
    assert open_model("exported").tokenizer
