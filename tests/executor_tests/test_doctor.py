import socket

import pytest

from executor.config.settings import Settings
from stepwell.doctor import checks


def by_check(finished, place):
    return {each["check"]: each for each in finished.json["checks"] if each["place"] == place}


def test_the_doctor_checks_each_place_names_each_fix_and_leaves_nothing(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        project.write("stepwell.toml", f'[regions.east]\nray = "{address}"\nstore = "east"\n')
        finished = project.stepwell("doctor", "--json", "--secret", "UNSET_KEY", status=1)
    here, east = by_check(finished, "local"), by_check(finished, "east")
    for name in ("store", "job", "libraries", "resume", "devices", "attention"):
        assert here[name]["status"] == "ok", here[name]
    assert here["secrets"]["status"] == "failed" and "UNSET_KEY. Export" in here["secrets"]["detail"]
    assert " is free in " in here["disk"]["detail"]
    assert (east["store"]["status"], east["job"]["status"]) == ("ok", "failed")
    assert "Check stepwell.toml" in east["job"]["detail"]
    assert [path.name for path in project.folder.iterdir()] == ["stepwell.toml"]


def test_a_bucket_that_keeps_old_versions_or_ignores_preconditions_is_reported(bucket, monkeypatch):
    import boto3

    enabled = {"Status": "Enabled"}
    boto3.client("s3").put_bucket_versioning(Bucket=bucket[5:], VersioningConfiguration=enabled)
    findings = checks.check(Settings(store=bucket), "any", [])
    assert next(findings).status == "ok" and "Status=Suspended" in next(findings).detail
    monkeypatch.setattr("executor.store.bucket.Bucket.create", lambda *_, **__: True)
    (finding,) = checks.check(Settings(store=bucket), "any", [])
    assert finding.status == "failed" and "conditional writes" in finding.detail


def test_missing_devices_and_a_wrong_kernel_fail():
    promised = {"kind": "H100", "device": "gpu", "chips": 4}
    (devices,) = checks._read_devices(
        {"promised": promised, "found": [], "library": "JAX", "hidden": False}, None
    )
    assert devices.status == "failed" and "jax[cuda12]" in devices.detail
    result = {"kernel": "fused", "precision": "bfloat16", "error": float("nan"), "tolerance": 0.03}
    assert next(checks._read_attention(result, None)).status == "failed"


@pytest.mark.slow
def test_a_kernel_that_ignores_segments_is_caught(monkeypatch):
    from posttrain.nn import attention, kernel_check

    packed = attention.packed
    monkeypatch.setattr(attention, "packed", lambda at, ends, *rest: packed(at, ends * 0 + 512, *rest))
    assert kernel_check.compare()["error"] > 0.1


@pytest.mark.slow
def test_a_store_that_never_answers_ends_at_the_timeout(project, bucket):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        finished = project.stepwell(
            "doctor", "--store", bucket, "--timeout=5", status=1, AWS_ENDPOINT_URL=address
        )
    assert "The store has not answered" in finished.out
