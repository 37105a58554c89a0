"""A committed output stays as it was committed."""

import hashlib

import pytest

from executor import run
from tests.store_tests.steps import shards


@pytest.fixture(params=["disk", "bucket"])
def store(request, tmp_path):
    return str(tmp_path / "store") if request.param == "disk" else request.getfixturevalue("bucket")


def test_a_commit_records_each_files_digest(store):
    made = run(shards(), store=store).output.ending
    assert made.digests == {name: hashlib.sha256(2 * name.encode()).hexdigest() for name in "abc"}
    assert all(made.stamps[name] for name in "abc")
