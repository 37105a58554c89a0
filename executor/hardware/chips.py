"""Memory and FLOP/s of each chip model. docs/cost.md gives the sources of these figures."""

import dataclasses
from collections.abc import Mapping

from executor.config.settings import Chip
from executor.declare.estimates import Hardware
from executor.declare.resources import to_bytes
from executor.hardware.accelerators import CPU, Demand, chip_of

# The model FLOPs utilization assumed for every chip. Published, tuned runs reach 26 to 67%.
MFU = 0.4


def _chip(gigabytes: int, bfloat16: float, float32: float) -> Chip:
    return Chip(gigabytes * 10**9, bfloat16 * MFU, float32 * MFU)


# The vendors' memory and dense peak TFLOP/s. A GPU's float32 is its TF32, and a TPU's is taken to be half.
CHIPS = {
    "V4": _chip(32, 275, 137.5),
    "V5E": _chip(16, 197, 98.5),
    "V5P": _chip(95, 459, 229.5),
    "V6E": _chip(32, 920, 460),
    "V7X": _chip(206, 2310, 1155),
    "T4": _chip(16, 8.1, 8.1),  # No bfloat16 or TF32.
    "V100": _chip(16, 15.7, 15.7),  # No bfloat16 or TF32.
    "L4": _chip(24, 121, 60),
    "A10G": _chip(24, 62.5, 31.2),
    "L40S": _chip(48, 362, 183),
    "A100": _chip(40, 312, 156),
    "A100-40G": _chip(40, 312, 156),
    "A100-80G": _chip(80, 312, 156),
    "H100": _chip(80, 989, 494.5),
    "H200": _chip(141, 989, 494.5),
    "B200": _chip(192, 2250, 1125),
    CPU: Chip(None, 0.05, 0.05),  # For one core.
}


def hardware_for(wanted: Demand, overrides: Mapping[str, Chip], detected_memory: int = 0) -> Hardware | None:
    """Look up the figures for `wanted`, or None if unknown. `detected_memory` is per chip, where measured."""
    name = chip_of(wanted.kind)
    chip = CHIPS.get(name, Chip())
    layers = [
        Chip(detected_memory or None),
        *(each for key, each in overrides.items() if chip_of(key) == name),
    ]
    for layer in layers:
        chip = dataclasses.replace(chip, **{key: value for key, value in vars(layer).items() if value})
    if not (chip.memory and chip.bfloat16_tflops):
        return None
    flops = 1e12 * (1 if wanted.chips else wanted.cpus or 1)
    return Hardware(
        kind=wanted.kind,
        device="tpu" if wanted.is_tpu else "gpu" if wanted.chips else "cpu",
        chips=wanted.hosts * (wanted.chips or 1),
        hosts=wanted.hosts,
        memory=to_bytes(chip.memory),
        bfloat16_flops=chip.bfloat16_tflops * flops,
        float32_flops=(chip.float32_tflops or chip.bfloat16_tflops / 2) * flops,
        cores=wanted.cpus,
    )
