"""Copies a W&B project's runs into an archive. It only ever reads from W&B.

Each run's metadata keeps a stamp of the state in which its history was fetched. A history is fetched
again only when the stamp has changed, and a file only when its checksum has. One run's failure leaves
its old copy as it was, and the other runs go on.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from analysis.archive.files import read_json, write_json
from analysis.archive.reader import HISTORY, METADATA
from analysis.archive.redact import redact, redact_text, secret_values
from analysis.archive.writer import ArchiveWriter, open_archive
from analysis.errors import AnalysisError, environment, require
from analysis.pull.files import checksum, pull_files
from analysis.runs.filters import NULLS, Filter, check_keys
from analysis.runs.run import Row, Run, flatten, parse_non_finite

PAGE_ROWS, SYSTEM_SAMPLES, TIMEOUT = 1000, 1000, 60
LIVE_STATES = ("running", "pending", "preempting")
FIELDS = ("id", "state", "group", "job_type", "tags", "notes", "commit", "created_at", "heartbeat_at", "url")
ARTIFACT_FIELDS = ("name", "type", "size", "digest", "aliases", "created_at")


@dataclass
class PullResult:
    """One run's entry in the manifest. `status` is new, updated, unchanged or failed."""

    id: str
    name: str
    state: str
    status: str = "unchanged"
    folder: str | None = None
    history_rows: int | None = None
    error: str | None = None
    warning: str | None = None
    file_errors: list[dict[str, str]] = field(default_factory=list)


def pull(
    project: str,
    out: str | os.PathLike[str],
    where: Filter = (),
    files: bool = True,
    workers: int = 8,
    progress: Callable[[PullResult, int], None] = lambda pulled, total: None,
) -> list[PullResult]:
    """Bring the archive `out` up to date with the runs of ENTITY/PROJECT that match `where`."""
    if len(parts := project.split("/")) != 2 or not all(parts):
        raise AnalysisError(f"Name the project as ENTITY/PROJECT, not {project!r}.")
    with open_archive(out) as archive, _client(archive.scratch) as wandb:
        try:
            api = wandb.Api(timeout=TIMEOUT)
            listed = list(api.runs(project, filters=_server_filters(where), per_page=50, lazy=False))
        except Exception as error:  # the client raises a dozen unrelated types
            raise AnalysisError(
                f"Cannot list the runs of {project}: {redact_text(str(error)).rstrip('.')}. "
                "Check the name, the connection and your key (WANDB_API_KEY, or `wandb login`)."
            ) from error
        remotes = _matching(listed, where)
        if not remotes:
            raise AnalysisError(f"No run of {project} matches {' and '.join(map(str, where)) or 'anything'}.")
        results = []
        pool = ThreadPoolExecutor(workers)
        try:
            jobs = [
                pool.submit(_pull_run, remote, archive, project, files, api.api_key) for remote in remotes
            ]
            for job in as_completed(jobs):
                results.append(job.result())
                progress(results[-1], len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
            results.sort(key=lambda pulled: pulled.id)
            entries = ({k: v for k, v in vars(pulled).items() if v is not None} for pulled in results)
            archive.update_manifest(entries, project=project)
    return results


@contextmanager
def _client(scratch: Path) -> Iterator[Any]:
    """Import wandb, set to keep its logs and caches in `scratch` and to send no error reports."""
    settings = {"WANDB_DIR": str(scratch), "WANDB_CACHE_DIR": str(scratch), "WANDB_ERROR_REPORTING": "false"}
    # The client's own 20 retries would hold a pull for a quarter of an hour on one broken run.
    settings |= {"WANDB_X_GRAPHQL_RETRY_MAX": "6", "WANDB_X_FILE_TRANSFER_RETRY_MAX": "3"}
    settings |= {"WANDB_SILENT": "true"}
    with environment(settings):
        wandb = require("wandb")
        try:
            yield wandb
        finally:
            if wandb.run is None:  # a run that the caller has open must go on
                wandb.teardown()


def _server_filters(where: Filter) -> dict[str, Any]:
    """Translate what the server can filter by. It only shortens the listing: `_matching` decides."""
    return {
        c.key.removeprefix("run."): {"$in": sorted(c.alternatives)}
        for c in where
        if c.key in ("run.tags", "run.group", "run.state")
        and c.relation == "="
        and not any(set(text) & set("*?[") or text.lower() in NULLS for text in c.alternatives)
    }


def _matching(remotes: Sequence[Any], where: Filter) -> list[Any]:
    runs = {
        Run(r.id, r.name or r.id, r.state, flatten(r.config), flatten(r.summary_metrics), _metadata(r)): r
        for r in {remote.id: remote for remote in remotes}.values()  # pages can overlap as runs are added
    }
    if runs:
        check_keys(list(runs), where)
    return [remote for run, remote in runs.items() if all(condition.matches(run) for condition in where)]


def _metadata(remote: Any) -> dict[str, Any]:
    about = {name: getattr(remote, name) for name in FIELDS}
    return about | {"name": remote.name or remote.id, "sweep": remote.sweep_name}


def _pull_run(
    remote: Any, archive: ArchiveWriter, project: str, files: bool, api_key: str | None
) -> PullResult:
    secrets = [*filter(None, [api_key]), *secret_values(remote.config)]
    pulled = PullResult(remote.id, redact_text(remote.name or remote.id, secrets), remote.state)
    try:
        folder = _pull_history(remote, archive, project, secrets, pulled)
        pulled.folder = str(folder.relative_to(archive.root))
        artifacts = [{key: getattr(a, key) for key in ARTIFACT_FIELDS} for a in remote.logged_artifacts()]
        write_json(folder / "logged_artifacts.json", redact(artifacts, secrets))
        fetched, errors = pull_files(remote, folder, archive.scratch, secrets, download=files)
        pulled.file_errors = [
            {"name": name, "error": _reason(error, secrets)} for name, error in errors.items()
        ]
        if fetched and pulled.status == "unchanged":
            pulled.status = "updated"
    except Exception as error:
        pulled.status, pulled.error = "failed", _reason(error, secrets)
    return pulled


def _reason(error: Exception, secrets: Sequence[str]) -> str:
    # An address may be signed, in its query.
    words = (word.partition("?")[0] if "://" in word else word for word in str(error).split())
    return redact_text(" ".join(words), secrets) or type(error).__name__


def _pull_history(
    remote: Any, archive: ArchiveWriter, project: str, secrets: list[str], pulled: PullResult
) -> Path:
    folder = archive.folder(remote.id)
    old = read_json(folder / METADATA) or {}
    if old.get("pulled_from", project) != project:
        raise AnalysisError(f"the archive's run of this id is from {old['pulled_from']}; use another --out")
    last, count = (remote.history_keys or {}).get("lastStep", -1), remote.history_line_count or 0
    stamp: list[Any] | None = [remote.state, remote.heartbeat_at, count, last]
    rows = system = None
    if (
        old.get("stamp") == stamp
        and remote.state not in LIVE_STATES
        and checksum(folder / HISTORY) == old.get("md5")
    ):
        pulled.history_rows = old.get("history_rows")
    else:
        rows = _scan(remote, last, count)
        if len(rows) < (kept := len(archive.rows(remote.id))):
            raise AnalysisError(
                f"W&B gave {len(rows):,} rows and the archive has {kept:,}, so the archive's copy stays. "
                f"If the run was rewound, delete {folder.name} and pull again"
            )
        if len(rows) < count and remote.state not in LIVE_STATES:
            pulled.warning = f"the history reaches its last step, but with {len(rows):,} of {count:,} rows"
            stamp = None
        system = remote.history(samples=SYSTEM_SAMPLES, stream="system", pandas=False)
        pulled.status, pulled.history_rows = "updated" if folder.exists() else "new", len(rows)
    metadata = old | _metadata(remote) | {"pulled_from": project, "history_rows": pulled.history_rows}
    summary = parse_non_finite(
        {key: value for key, value in remote.summary_metrics.items() if key != "_wandb"}
    )
    folder = archive.save(metadata, remote.config, summary, rows, system, secrets)
    if rows is not None:
        fetched = {"stamp": stamp, "md5": checksum(folder / HISTORY)}
        write_json(folder / METADATA, read_json(folder / METADATA) | fetched)
    return folder


def _scan(remote: Any, last: int, count: int) -> list[Row]:
    # A page is a range of steps. A run that logs by token count would otherwise take millions of them.
    stride = max(1, (last + 1) // max(count, 1))
    scan = remote.scan_history(page_size=PAGE_ROWS * stride, use_cache=False)
    rows = [parse_non_finite({key: value for key, value in row.items() if value is not None}) for row in scan]
    reached = max((row.get("_step", -1) for row in rows), default=-1)
    if (reached < last or (count and not rows)) and remote.state not in LIVE_STATES:
        got = f"stops at step {reached:,.0f}" if rows else "is empty"
        raise AnalysisError(
            f"the history that W&B gave {got}, but the run's last step is {last:,}. Pull again"
        )
    return rows
