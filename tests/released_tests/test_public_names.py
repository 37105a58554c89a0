"""A public function or class that is passed as an argument hashes as it did in the first release."""

import importlib

import pytest

from executor import step
from executor.identity.graph import Graph

# The names that were released. Later ones do not belong here.
RELEASED = {
    "analysis": (
        "AnalysisError Question Rule Run load rank read_archive write_report",
        "cd54aca47e4affd4cb8c6db1fadc3d7c9fd4b4792c2b18c3a92cfe2cea3e5e2b",
    ),
    "executor": (
        "Artifact Checkpoint Context Estimate Hardware Resources RunFailed Source Step UsageError "
        "command main require run setting step",
        "e65ee56dda2c5df3320f898cbf132e9a332f5c854abe35e0e690aa5b5d2289bc",
    ),
    "posttrain": (
        "Compute DpoConfig Holdout HubModel Lora Pipeline Reading Sampling SftConfig Training cache_stats "
        "download dpo evaluate export generate reference_logprobs sft tokenize tokenize_evals "
        "tokenize_suites train_dpo train_sft",
        "fd096090faa99bfd8f298613a51432652b4c20d3d63942c76ca5c96e10168739",
    ),
}


@step(version="1")
def takes(ctx, value): ...


@pytest.mark.parametrize("package", RELEASED)
def test_public_names_keep_their_released_hashes(package):
    """If this fails after a move, the old module belongs in executor/identity/public_names.py."""
    names, released = RELEASED[package]
    module = importlib.import_module(package)
    assert Graph().add([takes([getattr(module, name) for name in names.split()])]) == [released]
