"""Keeps every test, and every process that a test starts, away from outside hosts."""

import os
from pathlib import Path

import pytest

NOWHERE = "http://127.0.0.1:9"

for name in [name for name in os.environ if name.startswith(("STEPWELL_", "WANDB_"))]:
    del os.environ[name]

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    JAX_PLATFORMS="cpu",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    WANDB_BASE_URL=NOWHERE,
    WANDB_ERROR_REPORTING="false",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=NOWHERE,
)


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
