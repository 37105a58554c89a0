"""Transfers to and from buckets, through the real gcsfs and s3fs."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from executor.errors import StoreError
from executor.store import bucket as buckets
from executor.store.appended import Appender, join_parts, read_blocks
from executor.store.bucket import Bucket
from executor.store.copies import Copier
from tests.simulation import Memory


@contextlib.contextmanager
def gcs_that_answers(monkeypatch, status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield gcs_at(monkeypatch, server.server_port)
        server.shutdown()


def gcs_at(monkeypatch, port):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setattr("fsspec.config.conf", {"gcs": {"token": "anon"}})  # FSSPEC_GCS is read on import.
    return Bucket("gs://bucket/store")


@pytest.fixture
def gcs(gcs_bucket, monkeypatch):
    monkeypatch.setattr("fsspec.config.conf", {"gcs": {"token": "anon"}})
    return gcs_bucket


@pytest.mark.parametrize(
    ("status", "message", "fix"),
    [
        (403, "me@example.com does not have storage.objects.get access", "roles/storage.objectAdmin"),
        (400, "Bucket is a requester pays bucket but no user project provided.", "FSSPEC_GCS"),
    ],
)
def test_a_refusal_fails_at_once_and_names_its_fix(monkeypatch, status, message, fix):
    monkeypatch.setattr(buckets.time, "sleep", None)
    with gcs_that_answers(monkeypatch, status, {"error": {"code": status, "message": message}}) as files:
        with pytest.raises(StoreError, match=fix):
            files.read("record")
        assert files.retention_warning() is None


def test_soft_delete_is_pointed_out(monkeypatch):
    with gcs_that_answers(
        monkeypatch, 200, {"softDeletePolicy": {"retentionDurationSeconds": "604800"}}
    ) as it:
        assert "7 days" in it.retention_warning() and "--clear-soft-delete" in it.retention_warning()
    with gcs_that_answers(monkeypatch, 200, {"softDeletePolicy": {"retentionDurationSeconds": "0"}}) as it:
        assert it.retention_warning() is None


@pytest.mark.slow  # gcsfs itself tries six times, with pauses.
def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(buckets, "_SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(buckets, "_RETRY_SECONDS", -1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(StoreError, match="Timeout"):
        gcs_at(monkeypatch, silent.getsockname()[1]).read("record")


def test_a_transfer_that_fails_after_a_long_time_is_still_retried(bucket, monkeypatch):
    files, clock = Bucket(bucket), [0]

    def transfer():
        clock[0] += 5000
        return 1 / (clock[0] - 5000)

    monkeypatch.setattr(buckets, "time", type("time", (), {"monotonic": lambda: clock[0], "sleep": id}))
    assert files._request(transfer) == 1 / 5000


def test_an_upload_that_arrives_damaged_is_sent_again(gcs, tmp_path, monkeypatch):
    files = Bucket(gcs)
    (tmp_path / "weights").write_bytes(b"right")
    uploads = [files._fs.put_file, lambda source, path: files._fs.pipe_file(path, b"wrong")]
    monkeypatch.setattr(files._fs, "put_file", lambda *paths: uploads.pop()(*paths))
    files.publish(tmp_path, "out", ["weights"])
    assert files.read("out/weights") == b"right"


@pytest.mark.parametrize("service", ["gcs", "bucket"])
def test_a_copy_between_regions_stays_on_the_server(service, request, monkeypatch):
    url = request.getfixturevalue(service)
    (home := Bucket(f"{url}/east")).write("out/weights", b"12345")
    for transfer in ("fetch", "publish", "sha256"):
        monkeypatch.setattr(Bucket, transfer, None)
    copier = Copier(f"{url}/west", 10)
    folder = copier.folder("id", "train", home, "out", {"weights": 5})
    assert copier.files.read(f"{folder}/weights") == b"12345" and copier.moved == 5


class Counting(Memory):
    written = 0
    unlink = Memory.remove

    def write(self, key, data):
        self.written += len(data)
        super().write(key, data)


def test_a_growing_log_is_uploaded_a_few_times_over_and_reads_whole_at_any_moment(tmp_path):
    files, path, text = Counting(), tmp_path / "log", b""
    appender = Appender(files, "work/log.txt", str(path))
    with path.open("wb", buffering=0) as log:
        for beat in range(1100):  # An hour and a half.
            log.write(line := b"line %d\n" % beat)
            text += line
            appender.sync()
            if beat % 31 == 0 or beat == 1023:
                assert b"".join(read_blocks(files, "work/log.txt")) == text
                assert b"".join(read_blocks(files, "work/log.txt", len(text) - 3)) == text[-3:]
    assert len(files.names("work/log.txt.parts")) < 32 and files.written < 3 * len(text)
    appender.finish()
    assert files.read("work/log.txt") == text and not files.names("work/log.txt.parts")


def test_the_log_of_a_killed_attempt_is_joined(bucket):
    files = Bucket(bucket)
    for name, data in {"0-2": b"ab", "2-3": b"c", "0-4": b"abcd", "4-5": b"e"}.items():  # Killed mid-merge.
        files.write(f"work/log.txt.parts/{name}", data)
    join_parts(files, "work/log.txt")
    assert files.sizes("work") == {"log.txt": 5} and files.read("work/log.txt") == b"abcde"
