"""Post-training of language models as executor steps. `sft`, `dpo`, `grpo` and `distill` build whole graphs.

Importing this package and building a graph load no numerical library; see docs/post-training.md.
"""

from posttrain.config import DistillConfig, DpoConfig, GrpoConfig, SftConfig
from posttrain.endpoint.config import Endpoint
from posttrain.hub import HubModel
from posttrain.pipeline import Pipeline, custom_model, distill, dpo, grpo, sft
from posttrain.settings import Compute, Holdout, Lora, Loss, Reading, Sampling, Training
from posttrain.steps.evaluate import evaluate
from posttrain.steps.export import export
from posttrain.steps.generate import generate
from posttrain.steps.judge import judge
from posttrain.steps.models import download
from posttrain.steps.publish import publish
from posttrain.steps.tokenize import cache_stats, tokenize, tokenize_evals, tokenize_suites
from posttrain.steps.train import reference_logprobs, train_dpo, train_sft

__all__ = [
    "Compute",
    "DistillConfig",
    "DpoConfig",
    "Endpoint",
    "GrpoConfig",
    "Holdout",
    "HubModel",
    "Lora",
    "Loss",
    "Pipeline",
    "Reading",
    "Sampling",
    "SftConfig",
    "Training",
    "cache_stats",
    "custom_model",
    "distill",
    "download",
    "dpo",
    "evaluate",
    "export",
    "generate",
    "grpo",
    "judge",
    "publish",
    "reference_logprobs",
    "sft",
    "tokenize",
    "tokenize_evals",
    "tokenize_suites",
    "train_dpo",
    "train_sft",
]
