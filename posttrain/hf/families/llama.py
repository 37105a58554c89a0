"""Llama, and the many models that are saved as one."""

from posttrain.hf.architecture import Architecture
from posttrain.hf.families.common import attention, decoder, mlp


def llama(config: dict) -> Architecture:
    return decoder(config, attention(config), mlp(config, bias=bool(config.get("mlp_bias"))))
