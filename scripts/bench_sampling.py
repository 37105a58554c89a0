"""Times the sampler against transformers' `generate`, and prints the ratio.

    scripts/run python scripts/bench_sampling.py PEER_PYTHON [--rounds 3] [--rank 16] [--model NAME]

PEER_PYTHON is the interpreter of another environment, with torch, transformers and peft. Both sample 64
tokens after each of 32 chat prompts, in one batch, at temperature 1, in float32, with no stop token, top-k or
top-p. Each has a process of its own, and they take turns; the first round warms up, and the best of the rest
counts. Reading the prompts is timed, and loading and compiling are not. The machine must be idle: under load,
PyTorch's threads spin, and it is tens of times slower.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

COUNTRIES = (
    "France Japan Brazil Kenya Canada India Egypt Norway Peru Thailand Poland Chile Ghana Nepal Spain Cuba "
    "Italy China Mexico Sweden Greece Turkey Iran Vietnam Austria Hungary Ireland Morocco Finland Portugal "
    "Denmark Belgium"
)


def stepwell(folder: Path, prompts: list[list[int]], tokens: int, rank: int) -> Callable[[], int]:
    import numpy as np

    from posttrain import Lora, Sampling
    from posttrain.nn import devices, models
    from posttrain.sampling.sampler import Prompt, Sampler

    with devices.use_mesh():
        frozen, sampling = models.load(folder, "float32"), Sampling(tokens, temperature=1)
        adapters = models.init_adapters(frozen, Lora(rank), np.asarray(0, np.uint32)) if rank else None
    longest = max(map(len, prompts))
    sampler = Sampler(folder, sampling, "float32", [], str, longest_prompt=longest, prompts=len(prompts))
    seeded = [Prompt(prompt, [(0, number)]) for number, prompt in enumerate(prompts)]

    def sample() -> int:
        with devices.use_mesh():
            return sum(len(answer.tokens) for [answer] in sampler.sample((frozen, adapters), seeded))

    return sample


def transformers(folder: Path, prompts: list[list[int]], tokens: int, rank: int) -> Callable[[], int]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model, longest = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), max(map(len, prompts))
    model.generation_config.eos_token_id = None
    if rank:
        model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear")).eval()
    padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
    inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}

    @torch.inference_mode()
    def sample() -> int:
        whole = model.generate(**inputs, max_new_tokens=tokens, do_sample=True, top_k=0, pad_token_id=0)
        return whole[:, longest:].numel()

    return sample


def serve(name: str) -> None:
    """Read the job, and then sample once for each further line of input."""
    job = json.loads(input())
    sample = {"stepwell": stepwell, "transformers": transformers}[name](Path(job.pop("folder")), **job)
    for _ in sys.stdin:
        wall, cpu, tokens = time.perf_counter(), time.process_time(), sample()
        print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, tokens]), flush=True)


def main(scratch: Path) -> None:
    from huggingface_hub import snapshot_download
    from trainers import FOR_ALL, with_fast_mkl

    from posttrain import DpoConfig
    from posttrain.data.chat import ChatTemplate, load_tokenizer
    from posttrain.data.prompts import given_prompts

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("--model", default=DpoConfig.model)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank", type=int, default=0, help="give both an unmerged LoRA adapter")
    parser.add_argument("--no-prefix", action="store_true", help="make the prompts share no prefix")
    args = parser.parse_args()

    folder = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    chat = ChatTemplate(load_tokenizer(Path(folder)))
    questions = given_prompts([f"What is the capital of {name}?" for name in COUNTRIES.split()])
    prompts = list(map(chat.encode_prompt, questions))
    if args.no_prefix:  # Each gets another first token, and keeps its length.
        prompts = [[100 + number, *prompt[1:]] for number, prompt in enumerate(prompts)]
    job = json.dumps({"folder": folder, "prompts": prompts, "tokens": 64, "rank": args.rank})

    env, pipe = os.environ | FOR_ALL | {"HF_HUB_OFFLINE": "1"}, subprocess.PIPE
    pythons = {"stepwell": [sys.executable], "transformers": with_fast_mkl([args.peer_python], scratch)}
    workers = {
        name: subprocess.Popen(
            [*python, __file__, "--serve", name], stdin=pipe, stdout=pipe, env=env, text=True
        )
        for name, python in pythons.items()
    }
    rounds: dict[str, list] = {name: [] for name in workers}
    for number in range(args.rounds + 1):
        for name, worker in workers.items():
            print("go" if number else f"{job}\ngo", file=worker.stdin, flush=True)
            rounds[name].append(json.loads(worker.stdout.readline()))
    for name, worker in workers.items():
        worker.communicate()
        first, (wall, cpu, tokens) = rounds[name][0][0], min(rounds[name][1:])
        assert tokens == 64 * len(prompts)
        print(f"{name:12} {tokens / wall:5.0f} tokens/s  {wall:.2f} s  {cpu:.2f} CPU s  first: {first:.1f} s")
    ours, theirs = (min(each[1:]) for each in rounds.values())
    print(f"Stepwell is {theirs[0] / ours[0]:.2f} times as fast, and {theirs[1] / ours[1]:.2f} by CPU time.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main(Path(scratch))
