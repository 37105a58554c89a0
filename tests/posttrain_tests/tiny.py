"""Tiny random models and preference data for them, built without the network, JAX or PyTorch.

No two of their dimensions are equal, so a transposed weight cannot go unnoticed.
"""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from posttrain import DpoConfig, Holdout, Lora
from posttrain.data.token_cache import TokenDataset
from posttrain.hf.families import describe
from posttrain.hf.families.common import attention, decoder, mlp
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
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 5.0, 9.0]}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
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
    "gemma3_multimodal": {
        "model_type": "gemma3_text",
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "vision": _SIGLIP,
    },
    "qwen2_yarn": {"model_type": "qwen2", "rope_scaling": _YARN | {"beta_fast": 4}},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "olmo2": {"model_type": "olmo2", "tied": False},
    "olmo3": {
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": 5,
        "rope_theta": 500000.0,
        "rope_scaling": _YARN | {"attention_factor": 1.3},
    },
    # Of `probe_pairs`, some sequences have more than 16 tokens, some just 16, and greedy answers cross that.
    "phi3": {
        "model_type": "phi3",
        "head_dim": 8,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 16,
        "rope_scaling": _LONGROPE,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1], **_EXPERTS},
    "qwen3_5": {"model_type": "qwen3_5_text", **_QWEN3_5},
    "qwen3_5_moe_multimodal": {
        "model_type": "qwen3_5_moe_text",
        "tied": False,
        "shared_expert_intermediate_size": 28,
        "vision": _QWEN_VISION,
        **_QWEN3_5,
        **_EXPERTS,
    },
}
VISION_WEIGHT = "model.visual.stand_in"


def granite(config):
    """A family that Stepwell does not have, as a user would describe it."""
    return decoder(
        config,
        attention(config, scale=config["attention_multiplier"]),
        mlp(config),
        embedding_scale=config["embedding_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )


GRANITE = {
    "model_type": "granite",
    "family": granite,
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
GREEDY_TOKENS = 8
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


TREE = Shape(1, 96, 64, shared=True)


def execution_plan(shape=TREE, kernel=Kernel.SMALL_BLOCKS, precision="float32", lanes=1, recomputes=True):
    return ExecutionPlan("1 x cpu", 0, precision, kernel, lanes, recomputes, shape, shape, (shape,))


def plan_for(model, rows=1):
    return execution_plan(replace(TREE, rows=rows, shared=model.architecture.shares_prefixes(TREE.length)))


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


def build_tiny_model(
    folder,
    seed=0,
    tied=True,
    template=CHATML,
    special_tokens=(),
    vision=None,
    family=None,
    spread=0.15,
    **changes,
):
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
        "pad_token_id": None,
    } | changes
    name = config["model_type"].removesuffix("_text")
    config["architectures"] = [f"{name.title()}ForCausalLM"]
    if vision:
        config = {
            "model_type": name,
            "text_config": config,
            "vision_config": vision,
            "tie_word_embeddings": tied,
        }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": BOS, "eos_token_id": EOS}))

    rng, model = np.random.RandomState(seed), describe(config, family)

    def mean(name):
        if name.endswith("dt_bias"):
            return -3  # so that a DeltaNet's state lasts for many tokens
        return "norm" in name and (not model.zero_centered_norms or "linear_attn" in name)

    shapes = model.weights() | ({VISION_WEIGHT: (3, 7)} if vision else {})
    weights = {
        name: rng.normal(mean(name), spread, shape).astype(np.float32) for name, shape in shapes.items()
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
