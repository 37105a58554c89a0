"""Post-training of language models as executor steps. `dpo(config)` builds the whole graph.

Importing this package and building a graph load no numerical library; see docs/post-training.md.
"""

from posttrain.config import Compute, DpoConfig, Holdout, Lora, Training
from posttrain.hub import HubModel, download
from posttrain.pipeline import DpoPipeline, dpo
from posttrain.steps import cache_stats, evaluate, export, reference_logprobs, tokenize, train_dpo

__all__ = [
    "Compute",
    "DpoConfig",
    "DpoPipeline",
    "Holdout",
    "HubModel",
    "Lora",
    "Training",
    "cache_stats",
    "download",
    "dpo",
    "evaluate",
    "export",
    "reference_logprobs",
    "tokenize",
    "train_dpo",
]
