"""A stand-in for W&B's server on a loopback port, for tests that use the real `wandb` client.

    with WandbServer() as server:
        server.add("abc123", rows=[{"_step": 0, "loss": 0.7}], config={"lr": 1e-5})
        subprocess.run(command, env=os.environ | server.env(tmp_path))
        server.runs["abc123"].rows

It answers the GraphQL operations that the client sends, by their name, and takes the history stream
and file uploads of a live run. It serves one project under any name, and ignores the filters of a
query. `fail` and `hook` inject faults; `requests` records what was asked.
"""

import base64
import gzip
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

API_KEY = "0123456789abcdef0123456789abcdef01234567"
EMAIL = "author@lab.example"
CREATED = "2026-01-05T10:00:00Z"


@dataclass
class ServedRun:
    id: str
    name: str = ""
    state: str = "finished"
    group: str | None = None
    job_type: str | None = None
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    summary: dict | None = None  # by default, the last value of each metric
    rows: list = field(default_factory=list)
    system: list = field(default_factory=list)
    files: dict = field(default_factory=dict)  # name: bytes, or None for one that cannot be fetched
    artifacts: list = field(default_factory=list)
    hidden_steps: set = field(default_factory=set)  # counted, but left out of every page of history
    heartbeat: str = CREATED

    def node(self):
        last = {key: value for row in self.rows for key, value in row.items()}
        return {
            "id": f"stored-{self.id}",
            "projectId": "1",
            "name": self.id,
            "displayName": self.name or self.id,
            "state": self.state,
            "group": self.group,
            "jobType": self.job_type,
            "tags": self.tags,
            "config": json.dumps({key: {"value": value} for key, value in self.config.items()}),
            "summaryMetrics": json.dumps(last if self.summary is None else self.summary),
            "systemMetrics": "{}",
            "historyLineCount": len(self.rows),
            "historyKeys": {"lastStep": self.rows[-1]["_step"] if self.rows else -1, "keys": {}},
            "createdAt": CREATED,
            "heartbeatAt": self.heartbeat,
            "user": {"name": "author", "username": "author", "email": EMAIL},
            "readOnly": False,
            **dict.fromkeys(["sweepName", "commit", "description", "notes"]),
        }


class WandbServer:
    def __init__(self, page_size=2):
        self.runs = {}
        self.requests = []  # (operation, variables)
        self.page_size = page_size
        self.hook = lambda operation, variables: None  # may block, or return an HTTP status to answer with
        self._faults = {}
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self._http.handle_error = lambda *_: None  # clients are killed on purpose
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def add(self, run_id, **fields):
        self.runs[run_id] = ServedRun(run_id, **fields)
        return self.runs[run_id]

    def fail(self, operation, *statuses):
        """Answer the next requests of this operation with these statuses, one each."""
        self._faults.setdefault(operation, []).extend(statuses)

    def asked(self, operation):
        return [variables for name, variables in self.requests if name == operation]

    def env(self, folder):
        """Variables that point a client here, and keep its own files in `folder`."""
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": API_KEY,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            **{f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        }

    def answer(self, method, path, body):
        if path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            variables = request.get("variables") or {}
        elif path.endswith("/file_stream"):
            operation, variables = "FileStream", {"run": unquote(path.split("/")[-2]), **json.loads(body)}
        elif path.startswith("/blob/"):
            run, name = map(unquote, path.split("/")[2:])
            operation, variables = "Download" if method == "GET" else "Upload", {"run": run, "name": name[2:]}
        else:
            return 404, b"{}"
        self.requests.append((operation, variables))
        faults = self._faults.get(operation)
        if status := (faults.pop(0) if faults else self.hook(operation, variables)):
            return status if isinstance(status, tuple) else (status, b'{"error": "injected"}')
        if operation == "Download":
            content = self.runs[variables["run"]].files[variables["name"]]
            return (404, b"gone") if content is None else (200, content)
        if operation == "Upload":
            self.runs[variables["run"]].files[variables["name"]] = body
            return 200, b""
        reply = getattr(self, f"on_{operation}", lambda _: {})(variables)
        return 200, json.dumps(reply if operation == "FileStream" else {"data": reply}).encode()

    def _page(self, nodes, cursor):
        start = int(cursor or 0)
        chosen = nodes[start : start + self.page_size]
        end = start + len(chosen)
        return {
            "edges": [{"node": node, "cursor": str(i)} for i, node in enumerate(chosen, start + 1)],
            "pageInfo": {"__typename": "PageInfo", "endCursor": str(end), "hasNextPage": end < len(nodes)},
            "totalCount": len(nodes),
        }

    def _blob(self, run_id, name):
        # The prefix keeps a name such as ".." from being resolved as part of the address.
        return f"{self.url}/blob/{quote(run_id, safe='')}/f-{quote(name, safe='')}"

    # Reading

    def on_Viewer(self, _):
        viewer = {"id": "user", "entity": "lab", "username": "author", "name": "author", "email": EMAIL}
        return {"viewer": viewer | {"flags": "{}", "teams": {"edges": []}}}

    on_GetDefaultEntity = on_Viewer

    def on_ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def on_Runs(self, variables):
        if variables["project"] == "missing":
            return {"project": None}
        nodes = [run.node() for run in self.runs.values()]
        return {"project": {"runCount": len(nodes), "runs": self._page(nodes, variables.get("cursor"))}}

    def on_Run(self, variables):
        run = self.runs.get(variables["name"])
        return _in_run(run and run.node())

    on_RunHistoryKeys = on_Run

    def on_RunParquetHistory(self, variables):
        steps = [{"_step": row["_step"]} for row in self.runs[variables["runName"]].rows]
        return _in_run({"parquetHistory": {"parquetUrls": [], "liveData": steps}})

    def on_HistoryPage(self, variables):
        run = self.runs[variables["run"]]
        steps = range(variables["minStep"], variables["maxStep"])
        rows = [row for row in run.rows if row["_step"] in steps and row["_step"] not in run.hidden_steps]
        return _in_run({"history": [json.dumps(row) for row in rows[: variables["pageSize"]]]})

    def on_RunFullHistory(self, variables):
        run = self.runs[variables["name"]]
        sampled = {"events": run.system, "history": run.rows[:: len(run.rows) // variables["samples"] + 1]}
        return _in_run({name: [json.dumps(row) for row in rows] for name, rows in sampled.items()})

    def on_RunFiles(self, variables):
        run = self.runs[variables["name"]]
        nodes = [
            {
                "id": name,
                "name": name,
                "url": self._blob(run.id, name),
                "directUrl": self._blob(run.id, name) + "?signature=signed-secret",
                "sizeBytes": len(content or b""),
                "mimetype": "text/plain",
                "updatedAt": CREATED,
                "md5": base64.b64encode(hashlib.md5(content or b"").digest()).decode(),
            }
            for name, content in run.files.items()
        ]
        return _in_run({"fileCount": len(nodes), "files": self._page(nodes, variables.get("fileCursor"))})

    def on_RunOutputArtifacts(self, variables):
        nodes = [_artifact(name) for name in self.runs[variables["run"]].artifacts]
        return _in_run({"artifacts": self._page(nodes, variables.get("cursor"))})

    # Logging

    def on_RunResumeStatus(self, variables):
        run = self.runs.get(variables["name"])
        bucket = run and run.node() | {
            "logLineCount": 0,
            "eventsLineCount": len(run.system),
            "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
            "eventsTail": "[]",
            "wandbConfig": '{"t": {}}',
        }
        return {"model": _project(variables["project"]) | {"bucket": bucket}}

    def on_UpsertBucket(self, variables):
        run_id = variables.get("name") or variables["id"].removeprefix("stored-")
        inserted = run_id not in self.runs
        run = self.add(run_id, state="running") if inserted else self.runs[run_id]
        for ours, theirs in {"name": "displayName", "group": "groupName", "job_type": "jobType"}.items():
            setattr(run, ours, variables.get(theirs) or getattr(run, ours))
        run.tags = variables.get("tags") or run.tags
        run.config |= {
            key: item["value"] for key, item in json.loads(variables.get("config") or "{}").items()
        }
        bucket = run.node() | {"project": _project(variables.get("project") or "project")}
        return {"upsertBucket": {"bucket": bucket, "inserted": inserted}}

    def on_CreateRunFiles(self, variables):
        run_id = variables["run"]
        files = [{"name": name, "uploadUrl": self._blob(run_id, name)} for name in variables["files"]]
        return {"createRunFiles": {"runID": run_id, "uploadHeaders": [], "files": files}}

    def on_RunStoppedStatus(self, _):
        return _in_run({"stopped": False})

    def on_FileStream(self, variables):
        run, streams = self.runs[variables["run"]], variables.get("files") or {}
        for name, rows in {"wandb-history.jsonl": run.rows, "wandb-events.jsonl": run.system}.items():
            if chunk := streams.get(name):
                rows[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = map(
                    json.loads, chunk["content"]
                )
        if chunk := streams.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        ended = {0: "finished", 255: "killed"}.get(variables.get("exitcode") or 0, "failed")
        run.state = ended if variables.get("complete") else "running"
        return {"exitcode": None, "limits": {}}


def _in_run(fields):
    return {"project": {"run": fields}}


def _project(name):
    return {"id": "project", "internalId": "1", "name": name, "entity": {"id": "entity", "name": "lab"}}


def _artifact(name):
    collection = {"__typename": "ArtifactSequence", "name": name, "project": _project("project")}
    return {
        "__typename": "Artifact",
        "id": f"artifact-{name}",
        "artifactSequence": collection,
        "versionIndex": 0,
        "artifactType": {"name": "model"},
        "metadata": "{}",
        "ttlDurationSeconds": -2,
        "ttlIsInherited": False,
        "tags": [],
        "aliases": [],
        "state": "COMMITTED",
        "size": 16_000_000_000,
        "digest": "digest",
        "fileCount": 4,
        "createdAt": CREATED,
        **dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"]),
    }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, reply = self.server.stand_in.answer(self.command, self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        if status == 429:
            self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass
