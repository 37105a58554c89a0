"""A client for the parts of Ray's HTTP API that a coordinator needs."""

import http.client
import json
import os
import pickle
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from executor.backends.remote.package import Package
from executor.backends.remote.regions import Unreachable
from executor.config.regions import Region
from executor.errors import UsageError
from executor.hardware.accelerators import CPU, kind_of
from executor.schedule.fleet import HostSpec

SUCCEEDED = "It finished."
_TIMEOUT_SECONDS = 30
_MIN_BYTES_PER_SECOND = 100_000
_MAX_NODES = 10_000


class _NotFound(Unreachable):
    pass


def auth_token(region: Region) -> str | None:
    """Return the region's auth token, or else the one that Ray's own tools would use."""
    if region.token_env:
        if region.token_env not in os.environ:
            raise UsageError(f"Set the variable {region.token_env} to the token of {region.ray}.")
        return os.environ[region.token_env].strip()
    if not region.token_file and os.environ.get("RAY_AUTH_TOKEN"):
        return os.environ["RAY_AUTH_TOKEN"].strip()
    path = region.token_file or os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token"
    file = Path(path).expanduser()
    if region.token_file and not file.is_file():
        raise UsageError(f"{file} should hold the token of {region.ray}, but there is no such file.")
    return file.read_text().strip() if file.is_file() else None


class Cluster:
    def __init__(self, region: Region) -> None:
        self._address, self._token = str(region.ray).rstrip("/"), auth_token(region)

    def hosts(self) -> list[HostSpec]:
        reply = self._get_json(f"/api/v0/nodes?detail=1&limit={_MAX_NODES}")
        return sorted(map(_host, reply["data"]["result"]["result"]), key=repr)

    def put_value(self, name: str, value: object) -> None:
        """Pickle a value into the cluster's key-value store. Ray insists on a name like a zip file's."""
        self._request("PUT", f"/api/packages/gcs/{name}.zip", pickle.dumps(value))

    def submit(self, id: str, entrypoint: str, package: Package) -> None:
        name = f"_ray_pkg_{package.digest}.zip"
        try:
            self._request("GET", f"/api/packages/gcs/{name}")
        except _NotFound:
            self._request("PUT", f"/api/packages/gcs/{name}", package.data)
        runtime_env = {"working_dir": f"gcs://{name}", "config": {"eager_install": False}}
        job = {"submission_id": id, "entrypoint": entrypoint, "runtime_env": runtime_env}
        self._request("POST", "/api/jobs/", json.dumps(job).encode())

    def exit_reason(self, id: str) -> str | None:
        """Return why a Ray job ended, or None while it is pending or running."""
        try:
            job = self._get_json(f"/api/jobs/{id}")
        except _NotFound:
            return "The cluster has no record of it. Its head may have restarted."
        known = {"PENDING": None, "RUNNING": None, "SUCCEEDED": SUCCEEDED}
        return known.get(job["status"], (job.get("message") or job["status"])[-2000:])

    def _get_json(self, path: str) -> Any:
        try:
            return json.loads(self._request("GET", path))
        except ValueError:
            raise Unreachable(f"{self._address} does not answer like a Ray dashboard") from None

    def _request(self, method: str, path: str, data: bytes | None = None) -> bytes:
        request = urllib.request.Request(self._address + path, data, method=method)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        timeout = _TIMEOUT_SECONDS + len(data or b"") / _MIN_BYTES_PER_SECOND
        try:
            with urllib.request.urlopen(request, timeout=timeout) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            if error.code in (401, 403):
                raise Unreachable(f"{self._address} refused the token: set the region's token_file") from None
            kind = _NotFound if error.code == 404 else Unreachable
            raise kind(f"{self._address} answered {error.code}") from None
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"{self._address}: {getattr(error, 'reason', error)}") from None


def _host(node: dict[str, Any]) -> HostSpec:
    resources, labels = node["resources_total"], node.get("labels") or {}
    models = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
    kind, chips = CPU, 0
    if resources.get("TPU") and "ray.io/tpu-pod-type" in labels:
        kind, chips = kind_of(labels["ray.io/tpu-pod-type"]), resources["TPU"]
    elif resources.get("GPU"):
        kind, chips = kind_of(max(models, key=len)) if models else "GPU", resources["GPU"]
    is_alive = node["state"] == "ALIVE"
    return HostSpec(resources.get("CPU", 0), int(resources.get("memory", 0)), kind, int(chips), is_alive)
