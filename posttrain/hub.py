"""The Hugging Face Hub: pins a model's name to a commit, and fetches its config.json."""

import functools
import json
import os
import re
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import quote

from executor import Source, UsageError

TIMEOUT_SECONDS = 3.0
_COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepwell"


class HubModel(Source):
    """A repository on the Hugging Face Hub, as "org/name" or "org/name@revision"."""

    def pin(self) -> str:
        repo, _, revision = self.location.partition("@")
        return f"{repo}@{revision if _COMMIT.fullmatch(revision) else _resolve(repo, revision or 'main')}"

    def credentials(self) -> dict[str, str]:
        return Source(f"hf://{self.location}").credentials()


def hub_config(model: str) -> dict:
    """Fetch the config.json of a pinned model, without its weights."""
    if isinstance(found := _config_or_error(model), Exception):
        raise UsageError(f"Cannot fetch the config.json of {model}: {found}")
    return found


@functools.cache  # Errors are cached too, or each step of a sweep would wait for the time-out.
def _config_or_error(model: str) -> dict | Exception:
    from huggingface_hub import hf_hub_download

    repo, commit = model.split("@")
    try:
        file = hf_hub_download(repo, "config.json", revision=commit, etag_timeout=TIMEOUT_SECONDS)
    except OSError as error:
        return error
    return json.loads(Path(file).read_bytes())


def _resolve(repo: str, revision: str) -> str:
    """Return a revision's commit: from the Hub, or else the last that Stepwell or the Hub's client saw."""
    from huggingface_hub import constants

    cached = cache_folder() / "hub" / quote(f"{repo}@{revision}", safe="")
    hub_ref = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}" / "refs" / revision
    try:
        commit = _fetch_commit(repo, revision)
    except OSError as error:
        for file in (cached, hub_ref):
            if file.is_file():
                return file.read_text().strip()
        raise UsageError(
            f"Cannot find the model {repo} (revision {revision}): there is no such folder, no cached copy, "
            f"and the Hub did not give it ({error}). Check the name and the network; for a private or "
            "gated model, set HF_TOKEN."
        ) from None
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=cached.parent, delete=False) as draft:
        draft.write(commit)
    os.replace(draft.name, cached)
    return commit


def _fetch_commit(repo: str, revision: str) -> str:
    import httpx
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers

    if constants.HF_HUB_OFFLINE:
        raise OSError("HF_HUB_OFFLINE is set")
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
    answer: Future[str] = Future()

    def ask() -> None:
        try:
            reply = httpx.get(url, headers=build_hf_headers(), follow_redirects=True)
            if not reply.is_success:
                raise OSError(f"HTTP {reply.status_code}")
            answer.set_result(reply.json()["sha"])
        except Exception as error:
            answer.set_exception(OSError(str(error) or type(error).__name__))

    # In a thread, because no socket time-out covers looking up the host's name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise OSError(f"no answer in {TIMEOUT_SECONDS:g} s") from None
