"""A tiny random Llama and preference data for it, built without the network, JAX or PyTorch.

No two of its dimensions are equal, so a transposed weight cannot go unnoticed.
"""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from posttrain import DpoConfig, Holdout, Lora

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOS, EOS, TURN_START, TURN_END = range(4)
_WORDS = ["red", "green", "blue", "cat", "dog", "bird", "sun", "moon", "star", "one", "two", "three"]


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


def build_tiny_model(folder, seed=0, tied=True, template=CHATML):
    """Writes a Hugging Face model folder and returns its path as text."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocab = _write_tokenizer(folder, template)
    width, mlp, heads, kv_heads, head_size, layers = 32, 56, 4, 2, 12, 2
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": tied,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": BOS, "eos_token_id": EOS}))

    layer = {
        "self_attn.q_proj": (heads * head_size, width),
        "self_attn.k_proj": (kv_heads * head_size, width),
        "self_attn.v_proj": (kv_heads * head_size, width),
        "self_attn.o_proj": (width, heads * head_size),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (vocab, width), "model.norm": (width,)}
    if not tied:
        shapes["lm_head"] = (vocab, width)
    rng = np.random.RandomState(seed)
    weights = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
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


def _write_tokenizer(folder, template):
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
    # Like Llama's, it adds a BOS of its own unless told not to.
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer.get_vocab_size()
