"""`publish` with the Hub's own client, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from executor import RunFailed, Source, UsageError, run
from posttrain import HubModel, SftConfig, dpo, publish, sft
from posttrain.steps.model_card import lineage, model_card

TOKEN = "the-stand-ins-t0ken"


class Hub(BaseHTTPRequestHandler):
    """Has one repository. It takes weights through Git LFS and other files in the commit, as the Hub does."""

    def respond(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/lfs/"):
            hub.large[path.removeprefix("/lfs/")] = body
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": f"Invalid: {self.headers['Authorization']}"}, 401)
        if path == "/api/repos/create":
            status, asked = 200 if hub.private is None else 409, json.loads(body)
            if hub.private is None:
                hub.private = bool(asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/org/tuned"}, status)
        if "/preupload/" in path:
            modes = {
                file["path"]: "lfs" if "safetensors" in file["path"] else "regular"
                for file in json.loads(body)["files"]
            }
            return self.reply(
                {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}
            )
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.reply(
                {
                    "transfer": "basic",
                    "objects": [
                        x | {"actions": {"upload": {"href": f"{hub.url}/lfs/{x['oid']}"}}} for x in objects
                    ],
                }
            )
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                self.change(line["key"], line["value"])
            return self.reply({"commitOid": "c" * 40, "commitUrl": f"{hub.url}/org/tuned/commit/{'c' * 40}"})
        return self.reply(
            {"id": "org/tuned", "private": hub.private, "siblings": [{"rfilename": n} for n in hub.files]}
        )

    do_GET = do_POST = do_PUT = respond

    def change(self, kind, file):
        if kind == "file":
            self.server.files[file["path"]] = base64.b64decode(file["content"])
        elif kind == "lfsFile":
            self.server.files[file["path"]] = self.server.large[file["oid"]]
        elif kind == "deletedFile":
            del self.server.files[file["path"]]

    def reply(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.private, server.files, server.large = (
        f"http://127.0.0.1:{server.server_port}",
        None,
        {},
        {},
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    variables = {
        "ENDPOINT": server.url,
        "HUB_OFFLINE": 0,
        "HOME": tmp_path / "hf",
        "TOKEN": TOKEN,
        "HUB_DISABLE_XET": 1,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"HF_{name}", str(value))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def exported(finished):
    return finished("lora").export.path


def test_an_export_is_uploaded_privately_and_replaces_the_model_that_was_there(
    hub, exported, config, tmp_path
):
    result = run(publish(Source(exported), "org/tuned"), store=tmp_path / "store").result
    assert result == {"url": f"{hub.url}/org/tuned", "commit": "c" * 40, "folder": "merged", "private": True}
    assert hub.files["model.safetensors"] == (exported / "merged/model.safetensors").read_bytes()
    assert {"README.md", "tokenizer.json", "all_adapters/adapter_model.safetensors"} < hub.files.keys()
    assert not any(config.model.encode() in content for content in hub.files.values())

    hub.files["notes.txt"] = b"mine"
    run(publish(Source(exported), "org/tuned", folder="adapter"), store=tmp_path / "store")
    assert hub.files.keys() == {
        "README.md",
        "notes.txt",
        *(file.name for file in (exported / "adapter").iterdir()),
    }


def test_a_public_repository_or_a_wrong_token_is_refused_and_no_record_has_the_token(
    hub, exported, tmp_path, monkeypatch
):
    hub.private = False
    with pytest.raises(RunFailed, match="is public, so nothing was uploaded"):
        run(publish(Source(exported), "org/tuned"), store=tmp_path / "store")
    monkeypatch.setenv("HF_TOKEN", f"not-{TOKEN}")
    with pytest.raises(RunFailed, match=r"HTTP 401.*can write to org/tuned"):
        run(publish(Source(exported), "org/tuned", private=False), store=tmp_path / "store")
    assert not hub.files
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_the_card_tells_every_stage_and_no_path(config):
    first = sft(SftConfig(model="org/base@" + "a" * 40, train_data="/private/a|`b`.jsonl", lr=3e-4))
    pipeline = dpo(replace(config, model=first.export, loss="ipo", publish_to="org/tuned"))
    assert pipeline.publish.arguments["private"] is True
    base, stages = lineage(pipeline.export)
    assert isinstance(base, HubModel)
    metrics = {"eval/val/loss": 0.5, "before": {"eval/val/loss": 25.0}}
    card = model_card("org/tuned", base.pinned_to(base.pin()), stages, metrics, is_adapter=True)
    header = yaml.safe_load(card.split("---")[1])
    assert (header["base_model"], header["library_name"], header["tags"]) == (
        "org/base",
        "peft",
        ["stepwell", "dpo", "sft"],
    )
    expected = ["`a b .jsonl`", "`0.0003`", "Stage 2", "`pairs.jsonl`", "`1 × ipo`", "| `25` | `0.5` |"]
    assert sorted(expected, key=card.index) == expected
    assert "private" not in card
    with pytest.raises(UsageError, match="org/name"):
        dpo(replace(config, publish_to="tuned"))
