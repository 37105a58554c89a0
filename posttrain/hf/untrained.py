"""Finds tokens that a model was never trained to produce, from its output embeddings."""

from pathlib import Path

import numpy as np

from posttrain.hf.folders import read_architecture
from posttrain.hf.tensor_names import standard_name, standardized
from posttrain.hf.weights import open_weights

# As a fraction of the median row's norm. SmolLM2's <|im_end|> is 0.015 from its nearest row in the base
# model and 0.145 in the instruction-tuned one. Ordinary tokens are above 0.4.
_NEAR = 0.05
_CHUNK_ROWS = 4096


def is_untrained(folder: Path, token: int) -> bool:
    """Whether another token has nearly the same output embedding, so that no hidden state tells them apart.

    Tokens that are never a target all get the same gradient, which is how they come to be alike.
    """
    model = read_architecture(folder)
    name = model.hf_name("model.embed_tokens.weight" if model.tied else "lm_head.weight")
    with open_weights(folder) as weights:
        head = standardized(weights).read(standard_name(name))
    norms, distances = np.empty(len(head)), np.empty(len(head))
    for start in range(0, len(head), _CHUNK_ROWS):
        rows = head[chunk := slice(start, start + _CHUNK_ROWS)].astype(np.float32)
        norms[chunk] = np.linalg.norm(rows, axis=1)
        distances[chunk] = np.linalg.norm(rows - head[token].astype(np.float32), axis=1)
    return bool(np.delete(distances, token).min() < _NEAR * np.median(norms))
