"""Shared fixtures, the list of fast tests, and settings that keep every test away from outside hosts."""

import contextlib
import fcntl
import io
import json
import logging
import os
import pkgutil
import re
import signal
import socket
import struct
import sys
from pathlib import Path

import pytest

from stepwell_common import secrets
from tests.project import Project

NOWHERE = "http://127.0.0.1:9"
# What `pytest -m fast` runs: some of every package, in about two minutes on two cores.
FAST = {
    ".": ["common"],
    "analysis_tests": ["archive", "compare", "ranking", "report", "study"],
    "executor_tests": ["overrides", "quote", "running", "scheduler", "store"],
    "explain_tests": ["keep", "why"],
    "posttrain_tests": ["data", "graph", "readers", "schedule"],
    "released_tests": ["hashes", "training"],
    "store_tests": ["format_1", "gc"],
    "sweep_tests": ["halving", "matrix"],
}
FAST_FILES = {Path(__file__).parent / folder / f"test_{name}.py" for folder in FAST for name in FAST[folder]}

# Helpers get pytest's asserts. Hashing then takes them for tests, and does not analyse all in each `Graph`.
HELPERS = {f"tests.{module.name}" for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
pytest.register_assert_rewrite(*(HELPERS | {"scripts"}) - set(sys.modules))


def leave_the_network():
    """Where it is allowed, move to a network namespace that has only loopback. Children inherit it."""
    with contextlib.suppress(AttributeError, OSError):
        os.unshare(os.CLONE_NEWNET)
        set_flags, up = 0x8914, 0x1
        with socket.socket() as control:
            fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


leave_the_network()
# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
for name in [name for name in os.environ if name.startswith(("STEPWELL_", "WANDB_"))]:
    del os.environ[name]

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    JAX_PLATFORMS="cpu",
    MLFLOW_DISABLE_AGENT_HINT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    NO_GCE_CHECK="true",
    STEPWELL_IGNORE_EDITS="1",  # Pinned hashes hold while posttrain is being worked on.
    # The files and variables with which tests hold, break and watch their steps.
    STEPWELL_UNTRACKED="[go, hold, slow, seen, crash, broken, hang-*, diverge-*, notes.txt, HOLD*, F*_AT, "
    "outage, kill-*, FLAKY_FAULTS]",
    TPU_SKIP_MDS_QUERY="1",
    WANDB_BASE_URL=NOWHERE,
    WANDB_ERROR_REPORTING="false",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=NOWHERE,
)


def pytest_configure(config):
    config.addinivalue_line("markers", "fast: in one of the files that tests/conftest.py lists")
    for file in FAST_FILES:
        if not file.exists():
            raise pytest.UsageError(f"{file} is gone. Update FAST in tests/conftest.py.")


def pytest_itemcollected(item):
    if item.path in FAST_FILES and not item.get_closest_marker("slow"):
        item.add_marker("fast")


@pytest.fixture(autouse=True)
def no_secrets_from_earlier_tests():
    secrets._known = frozenset()
    secrets._variables_seen.clear()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    """The folder of public sample files beside the project. Tests that ask for it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.folder.mkdir()
    yield project
    project.close()


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of a new bucket in moto, which this process and its children can reach."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    name = f"bucket-{os.urandom(4).hex()}"
    boto3.client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def gcs_bucket(monkeypatch):
    """The URL of a bucket in gcp-storage-emulator, which is given the precondition check that it lacks."""
    from gcp_storage_emulator import server

    handle = server.Router.handle

    def handle_with_preconditions(router, method):
        handler = router._request_handler
        if "ifGenerationMatch=0" in handler.path:
            body = handler.rfile.read(int(handler.headers["Content-Length"]))
            handler.rfile = io.BytesIO(body)
            if re.search(rb'"name": "(.*?)"', body)[1].decode() in handler.storage.objects.get("bucket", {}):
                return handler.send_error(412)
        return handle(router, method)  # The server takes one request at a time, so this is atomic.

    monkeypatch.setattr(server.Router, "handle", handle_with_preconditions)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    emulator = server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    emulator.start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("FSSPEC_GCS", json.dumps({"token": "anon"}))
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    yield "gs://bucket"
    emulator.stop()
