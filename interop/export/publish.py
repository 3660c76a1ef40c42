"""Uploads an exported folder or GGUF file to the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import core
from core import UserError
from interop.export.model_card import is_replaceable_card
from runtime.console import first_line, needs

_LOG_IN = "set HF_TOKEN to a token with write access, or run `hf auth login`"
# transformers reads these too, so one that an earlier model left in the repository would change ours
_OVERRIDING_FILES = {"adapter_config.json", "added_tokens.json", "chat_template.jinja", "special_tokens_map.json"}


def check_push(repo_id: str) -> None:
    """Refuses a name or a token that cannot work, before the slow export. It changes nothing on the Hub."""
    with needs("--push_to_hub", "pip install huggingface_hub"):
        from huggingface_hub import HfApi, get_token
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
        raise UserError(f"--push_to_hub={repo_id} is not a repository's name: write it as user/name.")
    if not get_token():
        raise UserError(f"--push_to_hub needs a token, and there is none: {_LOG_IN}.")
    with _hub_errors(repo_id, "Nothing is exported yet; without --push_to_hub, exporting needs no Hub."):
        api = HfApi()
        account = api.whoami()
        exists = api.repo_exists(repo_id)
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise UserError(f"the token of {account['name']} may only read: {_LOG_IN}.")
    owners = [owner["name"] for owner in (account, *account.get("orgs", []))]
    # A fine-grained token need not list the organisations that it may write to.
    if repo_id.split("/")[0].lower() not in map(str.lower, owners) and not exists and role != "fineGrained":
        raise UserError(f"the token cannot create {repo_id}: begin --push_to_hub with {'/ or '.join(owners)}/.")


def push_export(path: Path, repo_id: str) -> None:
    """A new repository is private. One that exists keeps its visibility and its other files."""
    from huggingface_hub import HfApi

    api = HfApi()
    with _hub_errors(repo_id, f"The export stays in {path}."):
        if not api.repo_exists(repo_id):
            api.create_repo(repo_id, private=True)
            core.say(f"Created {repo_id} as a private repository: its settings page can make it public.")
        info = api.model_info(repo_id)
        message = "Upload a stockpot export"
        if path.is_file():
            api.upload_file(path_or_fileobj=path, path_in_repo=path.name, repo_id=repo_id, commit_message=message)
        else:
            present = {file.rfilename for file in info.siblings or []}
            skipped = [".DS_Store"]
            if "README.md" in present and _hub_card_is_users(api, repo_id, path):
                core.say(f"Kept the README.md of {repo_id}, which is yours.")
                skipped.append("README.md")
            api.upload_folder(folder_path=path, repo_id=repo_id, ignore_patterns=skipped, commit_message=message)
            if stale := sorted(name for name in present & _OVERRIDING_FILES if not (path / name).exists()):
                core.warn(f"{repo_id} still has {', '.join(stale)}, which would override this model's: delete them.")
    core.say(f"Uploaded {path} to {api.endpoint}/{repo_id}, which is {'private' if info.private else 'PUBLIC'}.")


def _hub_card_is_users(api: Any, repo_id: str, folder: Path) -> bool:
    """A generated card never replaces one that the user wrote. Their own, edited here, does."""
    cards = folder / "README.md", Path(api.hf_hub_download(repo_id, "README.md"))
    here, there = (is_replaceable_card(card.read_text("utf-8", "replace")) for card in cards)
    return here and not there


@contextmanager
def _hub_errors(repo_id: str, outcome: str) -> Iterator[None]:
    from huggingface_hub.errors import HFValidationError

    try:
        yield
    except HFValidationError as error:
        raise UserError(f"--push_to_hub={repo_id} is not a repository's name ({first_line(error)}).") from None
    except Exception as error:  # whatever this version's HTTP library raises; an LFS upload wraps that once more
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        if any(response is not None and response.status_code in (401, 403) for response in responses):
            raise UserError(f"the Hub refuses the token for {repo_id}: {_LOG_IN}. {outcome}") from None
        reason = first_line(error)
        raise UserError(f"cannot push to {repo_id} ({reason}): check the network, and try again. {outcome}") from None
