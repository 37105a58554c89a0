"""Tiny random models and preference data for them, built without the network, JAX or PyTorch.

No two of their dimensions are equal, so a transposed weight cannot go unnoticed.
"""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from posttrain import DpoConfig, Holdout, Lora
from posttrain.data.token_cache import TokenDataset
from posttrain.planning.bin_packing import Shape
from posttrain.planning.execution_plan import ExecutionPlan, Kernel

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOS, EOS, TURN_START, TURN_END = range(4)
_WORDS = ["red", "green", "blue", "cat", "dog", "bird", "sun", "moon", "star", "one", "two", "three"]

# Each has what is particular to its family switched on, with windows shorter than `probe_pairs`.
_LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_LATER_GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
FAMILIES = {
    "llama": {
        "tied": False,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "llama3", **_LLAMA3_ROPE},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "tied": False},
    "gemma": {"model_type": "gemma"},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, **_LATER_GEMMA},
    "gemma3": {
        "model_type": "gemma3_text",
        "tied": False,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        **_LATER_GEMMA,
    },
}
GREEDY_TOKENS = 8


TREE = Shape(1, 96, 64, shared=True)


def execution_plan(shape=TREE, kernel=Kernel.SMALL_BLOCKS, precision="float32", lanes=1, recomputes=True):
    return ExecutionPlan("1 x cpu", 0, precision, kernel, lanes, recomputes, shape, shape, (shape,))


def probe_pairs():
    """Three pairs of arbitrary tokens, which begin alike."""
    lengths = np.array([[9, 7, 4], [5, 3, 11], [14, 6, 6]])
    offsets = np.cumsum(lengths.sum(axis=1)) - lengths.sum(axis=1)
    tokens = np.random.RandomState(0).randint(4, 300, lengths.sum())
    tokens[offsets], tokens[offsets + 1] = BOS, TURN_START
    return TokenDataset(tokens, np.column_stack([offsets, lengths]))


def tiny_pairs(count=40, seed=0):
    """Pairs of uneven length with distinct prompts. The chosen side says please."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))

    return [
        {"prompt": f"{words(8)} {seed}.{n}?", "chosen": f"{words(6)} please", "rejected": f"{words(6)} never"}
        for n in range(count)
    ]


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def build_tiny_model(folder, seed=0, tied=True, template=CHATML, special_tokens=(), **changes):
    """Writes a Hugging Face model folder and returns its path as text. `changes` go into its config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "llama",
        "vocab_size": _write_tokenizer(folder, template, special_tokens),
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": tied,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    } | changes
    config["architectures"] = [config["model_type"].removesuffix("_text").title() + "ForCausalLM"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": BOS, "eos_token_id": EOS}))

    rng = np.random.RandomState(seed)
    norms_start_at = 0 if "gemma" in config["model_type"] else 1
    weights = {
        name: rng.normal(norms_start_at * ("norm" in name), 0.15, shape).astype(np.float32)
        for name, shape in _shapes(config).items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def tiny_config(folder):
    """Builds a model and data in `folder`. The run has 8 steps of 4 pairs, and 8 validation pairs."""
    return DpoConfig(
        model=build_tiny_model(Path(folder) / "model"),
        train_data=write_rows(Path(folder) / "pairs.jsonl", tiny_pairs()),
        holdout=Holdout(fraction=0.2),
        adapter=Lora(rank=6, alpha=9),
        lr=1e-2,
        batch_size=4,
    )


def _shapes(config):
    family, width, mlp, head = (
        config[x] for x in ("model_type", "hidden_size", "intermediate_size", "head_dim")
    )
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    if family in ("qwen3", "gemma3_text"):
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    if family in ("gemma2", "gemma3_text"):
        layer |= {"pre_feedforward_layernorm": (width,), "post_feedforward_layernorm": (width,)}
    biased = "qkv" if family == "qwen2" else "qkvo" if config.get("attention_bias") else ""
    biases = {f"self_attn.{x}_proj.bias": layer[f"self_attn.{x}_proj"][:1] for x in biased}
    layer = {f"{name}.weight": shape for name, shape in layer.items()} | biases

    layers = range(config["num_hidden_layers"])
    shapes = {f"model.layers.{n}.{name}": shape for n in layers for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    return (
        shapes
        if config["tie_word_embeddings"]
        else shapes | {"lm_head.weight": (config["vocab_size"], width)}
    )


def _write_tokenizer(folder, template, special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [*_WORDS, "please", "never", "user", "assistant"]
    tokenizer.train_from_iterator([*words, " " + " ".join(words)], trainer)
    tokenizer.add_special_tokens(list(special_tokens))
    # Like Llama's, it adds a BOS of its own unless told not to.
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer.get_vocab_size()
