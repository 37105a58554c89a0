"""Matches tensors across the spellings in which transformers has saved the same model.

The text model of a multimodal checkpoint is found under two prefixes, and experts are stored one by one or
fused. The standard spelling has no prefix, and fused experts.
"""

import functools
import re
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from executor import UsageError
from posttrain.hf.architecture import Architecture
from posttrain.hf.weights import Weights

_SPELLINGS = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"\.block_sparse_moe\.": ".mlp.",
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_FUSED_IN = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}
_FUSED_IN |= dict(zip(("w1", "w3", "w2"), _FUSED_IN.values(), strict=True))  # Mixtral's


class Place(NamedTuple):
    """Where a stored tensor belongs: it is the tensor `name`, or one block of an expert's rows in it."""

    name: str
    expert: int | None = None
    block: int = 0

    def within(self, whole: np.ndarray, rows: int) -> np.ndarray:
        return whole[self.expert, self.block * rows : (self.block + 1) * rows]


def standard_name(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def standardized(stored: Weights) -> Weights:
    """View weights in the standard spelling."""
    pieces: dict[str, dict[Place, str]] = defaultdict(dict)
    for name in stored.shapes:
        place = place_of(name)
        pieces[place.name][place] = name

    def shape(name: str) -> tuple[int, ...]:
        place, first = next(iter(pieces[name].items()))
        if place.expert is None:
            return stored.shapes[first]
        (rows, columns), blocks = stored.shapes[first], 1 + max(each.block for each in pieces[name])
        return len(pieces[name]) // blocks, blocks * rows, columns

    def read(name: str) -> np.ndarray:
        size, whole = shapes[name], None
        for place, each in pieces[name].items():
            piece = stored.read(each)
            if place.expert is None:
                return piece
            whole = np.empty(size, piece.dtype) if whole is None else whole
            place.within(whole, len(piece))[:] = piece
        assert whole is not None
        return whole

    shapes = {name: shape(name) for name in pieces}
    return Weights(shapes, read)


def replaced(base: Weights, trained: Weights) -> Weights:
    """View `base`, in its own spelling, with the tensors that were trained. The rest are left as they are."""
    trained = standardized(trained)
    read_trained = functools.lru_cache(maxsize=2)(trained.read)  # A layer's experts take turns at two.

    def read(name: str) -> np.ndarray:
        if (place := place_of(name)).name not in trained.shapes:
            return base.read(name)
        if place.expert is None:
            return trained.read(place.name)
        return place.within(read_trained(place.name), base.shapes[name][0])

    # Some checkpoints also store a copy of a tied head, which would now be stale.
    stale = {"lm_head.weight"} - trained.shapes.keys()
    return Weights(
        {name: size for name, size in base.shapes.items() if standard_name(name) not in stale}, read
    )


def check_tied_head(model: Architecture, standard: Weights) -> None:
    """Refuse a tied model that stores a head of its own. transformers 5 would use it, and 4 would not."""
    names = [standard_name(model.hf_name(f"{name}.weight")) for name in ("model.embed_tokens", "lm_head")]
    if not (model.tied and names[1] in standard.shapes):
        return

    def checksum(name: str) -> int:  # so that the two are never held together
        total = 0
        for row in standard.read(name):
            total = zlib.crc32(row.astype(np.float32).data, total)
        return total

    if checksum(names[0]) != checksum(names[1]):
        raise UsageError(
            "The model ties its head to its embeddings, but its weights hold a different lm_head. To use "
            "that head, set tie_word_embeddings to false in config.json. Otherwise, remove the tensor."
        )


def place_of(name: str) -> Place:
    name = standard_name(name)
    if (match := _ONE_EXPERT.fullmatch(name)) and match[3] in _FUSED_IN:
        fused, block = _FUSED_IN[match[3]]
        return Place(f"{match[1]}.{fused}", int(match[2]), block)
    return Place(name)
