"""Pinning and downloading, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pandas as pd
import pytest
from huggingface_hub import constants

from executor import Source, UsageError, run, step
from executor.config.regions import Region
from executor.config.settings import Settings
from executor.driver.dispatch import Dispatch
from executor.hardware.places import Place
from executor.identity.graph import Graph
from posttrain import HubModel, download, hub, tokenize
from tests.posttrain_tests.tiny import tiny_pairs

FIRST, SECOND = "a" * 40, "b" * 40


@step
def stamp(ctx, model):
    return os.urandom(8).hex()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.awake.wait()
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if "/org/model/" not in path + "/":
            return self.send_error(404)
        if "/revision/" in path or name == "model":
            siblings = [{"rfilename": file} for file in server.files]
            body = json.dumps({"id": "org/model", "sha": server.commit, "siblings": siblings}).encode()
        elif "/tree/" in path or "/paths-info/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for n, x in server.files.items()
            ]
            if self.command == "POST":
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
                listing = [file for file in listing if file["path"] in asked]
            body = json.dumps(listing).encode()
        else:
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = server.files[name]
            server.fetched.add(name)
        self.send_response(200)
        for header, value in {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": server.commit,
        }.items():
            self.send_header(header, value)
        self.end_headers()
        return self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path, config):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commit, server.fetched, server.awake = FIRST, set(), threading.Event()
    server.files = {file.name: file.read_bytes() for file in Path(config.model).iterdir()}
    server.awake.set()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.partition("/{repo_id}")[2]
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"{url}/{{repo_id}}{files}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    variables = {
        "HF_ENDPOINT": url,
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_CACHE": tmp_path / "hub",
        "XDG_CACHE_HOME": tmp_path,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.awake.set()
    server.shutdown()
    server.server_close()


def test_a_name_follows_its_branch_and_keeps_its_last_commit_when_the_hub_is_silent(server, monkeypatch):
    assert HubModel("org/model").pin() == f"org/model@{FIRST}"
    server.commit = SECOND
    assert HubModel("org/model").pin() == f"org/model@{SECOND}"
    server.commit = FIRST
    server.awake.clear()
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.1)
    assert HubModel("org/model").pin() == f"org/model@{SECOND}"


def test_offline_a_model_that_another_program_cached_is_found(server, monkeypatch, tmp_path):
    refs = tmp_path / "hub" / "models--org--model" / "refs"
    refs.mkdir(parents=True)
    (refs / "main").write_text(SECOND)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert HubModel("org/model").pin() == f"org/model@{SECOND}"


def test_an_unknown_model_is_refused_by_name(server):
    with pytest.raises(UsageError, match=r"org/typo.*HTTP 404"):
        HubModel("org/typo").pin()


def test_a_download_leaves_out_code_and_pickles_and_works_again_offline(server, tmp_path, monkeypatch):
    wanted = set(server.files)
    server.files |= {"modeling.py": b"", "pytorch_model.bin": b""}
    online = run(download(HubModel("org/model")), store=tmp_path / "first")
    assert {file.name for file in online.path.iterdir()} == server.fetched == wanted

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = run(download(HubModel("org/model")), store=tmp_path / "second")
    assert offline.hash == online.hash
    assert (offline.path / "model.safetensors").read_bytes() == server.files["model.safetensors"]


def test_a_commit_that_touches_only_the_readme_reruns_only_the_download(server, tmp_path):
    def launch():
        return run(stamp(download(HubModel("org/model"))), store=tmp_path / "store").result

    first = launch()
    server.commit, server.files = SECOND, server.files | {"README.md": b"# Better words"}
    assert launch() == first
    server.commit, server.files = "c" * 40, server.files | {"generation_config.json": b'{"top_k": 3}'}
    assert launch() != first


def test_a_published_export_is_downloaded_with_its_adapters(server, tmp_path):
    server.files |= {"all_adapters/adapter_config.json": b"{}", "onnx/config.json": b"[]"}
    folder = run(download(HubModel("org/model")), store=tmp_path / "store").path
    assert [file.relative_to(folder) for file in folder.glob("*/*")] == [
        Path("all_adapters/adapter_config.json")
    ]


def test_another_architecture_is_refused_before_its_weights_are_fetched(server, tmp_path):
    server.commit, server.files["config.json"] = "d" * 40, b'{"model_type": "mamba"}'
    with pytest.raises(UsageError, match="'mamba' is not supported"):
        run(download(HubModel("org/model")), store=tmp_path / "store")
    assert "model.safetensors" not in server.fetched


def test_a_data_set_on_the_hub_gives_the_tokens_of_a_local_file(server, bench, config):
    server.files = {"README.md": b"# Pairs", "train-0.parquet": pd.DataFrame(tiny_pairs()).to_parquet()}
    places = config.train_data, "hf://datasets/org/model", "hf://datasets/org/model/train-*"
    caches = [bench(tokenize(Source(config.model), Source(place))).path for place in places]
    assert len({(folder / "tokens.bin").read_bytes() for folder in caches}) == 1


def test_a_model_in_several_files_is_not_also_kept_in_the_hubs_cache(server, bench, tmp_path):
    weights = server.files["model-00001.safetensors"] = server.files.pop("model.safetensors")
    server.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "model-00001.safetensors"}}'
    folder = bench(download(HubModel(f"org/model@{FIRST}"))).path
    assert {file.name for file in folder.iterdir()} == server.files.keys()
    assert (folder / "model-00001.safetensors").read_bytes() == weights
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


def test_the_token_and_endpoint_go_to_the_remote_steps_that_read_the_hub(server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(token := "hf_" + "k" * 34)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN", "")
    graph, settings = Graph(), Settings(regions={"east": Region(ray="http://head", store="east")})
    hashes = graph.add([download(HubModel("org/model")), stamp(Source("hf://datasets/org/model")), stamp(1)])
    model, data, other = (Dispatch(graph, settings, []).job(hash, 1, {}, Place("east")) for hash in hashes)
    assert list(model.how.secrets) == list(data.how.secrets) == ["HF_TOKEN", "HF_ENDPOINT"]
    assert (
        os.environ["HF_TOKEN"] == token
        and token in model.masked
        and token.encode() not in model.claim.to_bytes()
    )
    assert not other.how.secrets
