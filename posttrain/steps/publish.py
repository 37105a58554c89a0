"""The `publish` step, which uploads an export to the Hugging Face Hub."""

import fnmatch
import json
import os
import re
from pathlib import Path

from executor import Artifact, Context, Source, Step, UsageError, require, step
from posttrain.hub import HubModel
from posttrain.settings import check
from posttrain.steps.model_card import Stage, lineage, model_card

_TOKEN = "HF_TOKEN"
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FOLDERS = ("merged", "adapter", "all_adapters")
# Left over from an earlier upload, these would be loaded in place of the new model's files.
_REPLACED = ("config.json", "model*.safetensors*", "adapter_*", "all_adapters/*", "chat_template.jinja")


def publish(
    export: Artifact,
    repo: str,
    *,
    private: bool = True,
    folder: str | None = None,
    evaluation: Artifact | None = None,
) -> Step:
    """Return a step that uploads a folder of `export` to `repo`, with a card that has `evaluation`'s metrics.

    By default that is the folder which the export says to serve, or `merged` if its base is not on the Hub.
    """
    require("train", "huggingface_hub")
    from huggingface_hub import constants

    check(isinstance(repo, str) and bool(_REPO.fullmatch(repo)), "The repository", repo, "named as org/name")
    check(folder in (None, *_FOLDERS), "folder", folder, f"one of {', '.join(_FOLDERS)}")
    # With neither, the launch is refused for the missing secret, before any training.
    uses_login = not os.environ.get(_TOKEN) and os.path.exists(constants.HF_TOKEN_PATH)
    uploading = upload(export, repo, private, folder, *lineage(export), evaluation)
    return uploading.options(name="publish", secrets=[] if uses_login else [_TOKEN])


@step(version="1", warm="posttrain", describe=lambda result: f"{result['folder']}/ is at {result['url']}")
def upload(
    ctx: Context,
    export: Artifact,
    repo: str,
    private: bool,
    folder: str | None,
    base: HubModel | str,
    stages: list[Stage],
    evaluation: Artifact | None,
) -> dict:
    """Upload the files and the card as one commit."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub.errors import HfHubHTTPError

    folder = folder or _default_folder(export, base)
    if not (root := export.path / folder).is_dir():
        raise UsageError(f"The export has no folder {folder}/. Choose another with `folder`.")
    files = {
        str(file.relative_to(root)): _content(file) for file in sorted(root.rglob("*")) if file.is_file()
    }
    card = model_card(repo, base, stages, evaluation.result if evaluation else {}, folder != "merged")
    files["README.md"] = card.encode()

    ctx.phase("uploading")
    api = HfApi()
    try:
        url = api.create_repo(repo, private=private, exist_ok=True)
        found = api.model_info(repo)
        if private and not found.private:
            raise UsageError(
                f"{repo} exists and is public, so nothing was uploaded. Make it private, choose another "
                "name, or set publish_private=false."
            )
        old = [each.rfilename for each in found.siblings or () if each.rfilename not in files]
        stale = sorted({name for pattern in _REPLACED for name in fnmatch.filter(old, pattern)})
        changes = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*each) for each in files.items())]
        commit = api.create_commit(repo, changes, commit_message="Upload with Stepwell")  # type: ignore[arg-type]
    except HfHubHTTPError as error:
        if (status := error.response.status_code) not in (401, 403):
            raise
        raise UsageError(
            f"The Hub refused (HTTP {status}). Set {_TOKEN} to a token that can write to {repo}."
        ) from None
    return {"url": str(url), "commit": commit.oid, "folder": folder, "private": found.private}


def _default_folder(export: Artifact, base: HubModel | str) -> str:
    """Choose the folder to serve, unless it is an adapter for a model that others cannot get."""
    present = [name for name in _FOLDERS if (export.path / name).is_dir()] or ["merged"]
    if "merged" not in present:
        return present[-1]
    is_on_hub = isinstance(base, HubModel) and not isinstance(export, Source)
    return export.result.get("serve", "merged") if is_on_hub else "merged"


def _content(file: Path) -> Path | bytes:
    """Return what to upload for a file. An adapter's config must not tell where a local model lies."""
    if file.name != "adapter_config.json":
        return file
    config = json.loads(file.read_bytes())
    return json.dumps(
        config if config.get("revision") else config | {"base_model_name_or_path": None}, indent=2
    ).encode()
