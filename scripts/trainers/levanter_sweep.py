"""Runs `job.json` with Levanter's `train_dpo`.

The members share a process, the token cache, the compile cache and the reference's log-probs of the held-out
pairs. Levanter has no setting that keeps those of the training pairs, packs pairs, or leaves out the last
checkpoint.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import draccus
import jax
from levanter.main import train_dpo
from levanter.models.llama import LlamaConfig
from peer import serve
from transformers import AutoConfig


class Metrics(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.curves: dict[str, dict] = defaultdict(dict)

    def emit(self, record: logging.LogRecord) -> None:
        event = json.loads(record.getMessage())
        for name, value in event.get("metrics", {}).items():
            # The last step is logged twice.
            self.curves[name].setdefault(event.get("step"), value)

    def curve(self, name: str) -> list[float]:
        return list(self.curves[name].values())


def as_whole_chats(file: str | None, name: str) -> list[str]:
    if file is None:
        return []
    pairs = map(json.loads, Path(file).read_text().splitlines())
    chats = ({side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in pairs)
    Path(name).write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return [str(Path(name).absolute())]


def data_settings(job: SimpleNamespace) -> dict:
    chats = {"type": "preference_chat", "chat_template": job.template}
    source = {
        "type": "url",
        "format": chats,
        "train_urls": as_whole_chats(job.train, "train.jsonl"),
        "validation_urls": as_whole_chats(job.held_out, "held_out.jsonl"),
    }
    return {
        "tokenizer": job.model,
        "cache_dir": str(Path("tokens").absolute()),
        "components": {"pairs": {"source": source, "format": chats}},
        "shuffle": job.shuffle,
        "mixture_block_size": job.batch_size,
    }


def train(job: SimpleNamespace, data: dict, lr: float, seed: int) -> dict:
    folder = Path(f"lr{lr}_seed{seed}").absolute()
    only_at_the_end = job.steps + 1  # Hooks are forced after the last step, even those that have just run.
    settings = {
        "data": data,
        "initialize_from_hf": job.model,
        "train_seq_len": job.length,
        "beta": job.beta,
        "reference": {"type": "separate", "model_path": job.model},
        "reference_eval_cache": {"mode": "build_or_load"},
        "validation_split_fraction": None,
        "optimizer": {
            "learning_rate": lr,
            "lr_schedule": "cosine",
            "warmup": 0,
            "min_lr_ratio": 0.0,
            "beta2": 0.999,
            "max_grad_norm": 1.0,
            "weight_decay": job.weight_decay,
        },
        "trainer": {
            "seed": seed,
            "num_train_steps": job.steps,
            "train_batch_size": job.batch_size,
            "per_device_parallelism": job.micro_batch,
            "steps_per_eval": only_at_the_end,
            "require_accelerator": False,
            "distributed": {"initialize_jax_distributed": False},
            "jax_compilation_cache_dir": str(Path("compiled").absolute()),
            "checkpointer": {"base_path": str(folder / "checkpoints"), "append_run_id_to_base_path": False},
            "tracker": {"type": "json_logger"},
            "watch": {"watch_targets": []},
            "log_jaxprs": False,
            "log_xla_hlo": False,
        },
    }
    if job.rank:
        lora = {"type": "lora", "r": job.rank, "alpha": job.rank, "target_modules": job.target_modules}
        as_in_peft = {"a_init_mode": "random", "zero_init_b": True}
        settings |= {"adapter": lora | as_in_peft, "reference": {"type": "adapter_base"}}
    exports = {"peft_save_path": str(folder / "adapter"), "merged_hf_save_path": str(folder / "merged")}
    if job.export:
        settings |= exports | {"hf_save_steps": only_at_the_end}
    # `use_hf_model_config` would put gradient checkpointing back to its default.
    model = replace(
        LlamaConfig.from_hf_config(AutoConfig.from_pretrained(job.model)),
        reference_checkpoint=job.model,
        tokenizer=job.model,
        gradient_checkpointing=job.recompute,
    )

    logger, metrics = logging.getLogger("levanter.json_logger"), Metrics()
    logger.addHandler(metrics)
    train_dpo.main(replace(draccus.decode(train_dpo.TrainDpoConfig, settings), model=model))
    logger.removeHandler(metrics)
    return {
        "losses": metrics.curve("train/loss"),
        "seconds": metrics.curve("throughput/duration"),
        "held_out_loss": job.held_out and metrics.curve("eval/pairs/loss")[-1],
        "reference_margin": job.held_out and metrics.curve("eval/pairs/dpo_margin_ref")[-1],
        "exports": list(exports.values()) if job.export else [],
    }


def mend_the_reference_cache() -> None:
    """As released it never hits, because it compares dataclasses with the JSON that it made of them."""
    identity = train_dpo._reference_eval_cache_identity
    train_dpo._reference_eval_cache_identity = lambda config: json.loads(
        json.dumps(identity(config), default=asdict)
    )


def sweep(job: SimpleNamespace) -> Iterator[dict]:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    mend_the_reference_cache()
    data = data_settings(job)
    return (train(job, data, lr, seed) for lr, seed in job.members)


if __name__ == "__main__":
    serve(sweep, ["marin-levanter", "jax"])
