"""Writes the GPU check's inputs: random weights in a real model's shape, and random words in real lengths."""

import json
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from posttrain.hf.weights import write_safetensors

# Tokens in the prompt, the chosen and the rejected answer of 32 pairs, evenly spaced by length among the 99
# of up to 4,096 tokens in a sample of Ai2's Tulu 3 preference data (open-instruct's preference_sample.jsonl).
_LENGTHS = (
    "57,12,8 71,30,22 76,38,50 72,86,96 109,86,106 245,8,6 68,224,141 175,128,59 251,64,45 124,186,208 "
    "290,68,36 290,81,65 388,21,25 74,393,268 71,436,340 169,184,400 274,244,441 55,394,679 428,417,311 "
    "150,718,472 521,385,131 805,51,131 786,252,161 500,605,295 276,849,846 1014,109,121 152,1146,980 "
    "55,1355,364 1590,4,31 918,1160,313 345,134,2321 3870,58,185"
)
_SPECIAL = ["<end>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_RANDOM_VALUES = 2**22 - 3  # Weights repeat after so many, as drawing 8 billion takes minutes. It is prime.


@dataclass(frozen=True)
class Size:
    """A Llama's shape, and the work that it is given."""

    config: dict
    batch_size: int = 32
    steps: int = 3  # The first is not timed.
    rank: int = 16
    new_tokens: int = 64  # sampled after each prompt of a batch
    shrink: int = 1  # divides the lengths

    def shallow(self) -> "Size":
        """The same widths in two layers, for the checks that are not timed."""
        return replace(
            self, config=self.config | {"num_hidden_layers": 2}, batch_size=min(8, self.batch_size)
        )


def _llama(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int, tied: bool) -> dict:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 0,
    }


SIZES = {
    "toy": Size(_llama(2, 64, 96, 4, 2, 512, tied=True), batch_size=4, rank=4, new_tokens=8, shrink=16),
    "1b": Size(_llama(16, 2048, 8192, 32, 8, 128256, tied=True)),  # Llama 3.2 1B
    "8b": Size(_llama(32, 4096, 14336, 32, 8, 128256, tied=False)),  # Llama 3.1 8B
}


def write(folder: Path, size: Size) -> None:
    (folder / "model").mkdir(parents=True)
    (folder / "model" / "config.json").write_text(json.dumps(size.config))
    (folder / "model" / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    _write_weights(folder / "model", size.config)
    words = [f"w{number}" for number in range(len(_SPECIAL), size.config["vocab_size"])]
    _write_tokenizer(folder / "model", words)
    _write_data(folder, size, np.array(words))


def _write_weights(folder: Path, config: dict) -> None:
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys, norm = hidden * config["num_key_value_heads"] // config["num_attention_heads"], (hidden,)
    layer = {f"self_attn.{x}_proj": (keys if x in "kv" else hidden, hidden) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
    numbers = range(config["num_hidden_layers"])
    shapes = {f"model.layers.{n}.{name}": shape for n in numbers for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (vocab, hidden), "model.norm": norm}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (vocab, hidden)}
    random, dtype = np.random.default_rng(0), np.dtype(ml_dtypes.bfloat16)
    values = random.normal(0, hidden**-0.5, _RANDOM_VALUES).astype(dtype)
    layout = {f"{name}.weight": (shape, dtype) for name, shape in shapes.items()}

    def draw(name: str) -> np.ndarray:
        if (shape := layout[name][0]) == norm:
            return np.ones(shape, dtype)
        return np.resize(np.roll(values, random.integers(len(values))), shape)

    write_safetensors(folder / "model.safetensors", layout, draw)


def _write_tokenizer(folder: Path, words: list[str]) -> None:
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(_SPECIAL + words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write_data(folder: Path, size: Size, words: np.ndarray) -> None:
    random, count = np.random.default_rng(0), size.steps * size.batch_size
    lengths = np.array([each.split(",") for each in _LENGTHS.split()], int) // size.shrink + 1
    for name, chosen in (("train", islice(cycle(random.permutation(lengths)), count)), ("val", lengths[:4])):
        texts = [[" ".join(random.choice(words, length)) for length in pair] for pair in chosen]
        for method, keys in (("dpo", ("prompt", "chosen", "rejected")), ("sft", ("prompt", "completion"))):
            rows = (json.dumps(dict(zip(keys, each, strict=False))) + "\n" for each in texts)
            (folder / f"{method}_{name}.jsonl").write_text("".join(rows))
