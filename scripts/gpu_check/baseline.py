"""python baseline.py JOB: the GPU check's work with transformers and PEFT, in bfloat16. Prints its times.

It imports nothing of Stepwell's. Each batch is sorted and cut into micro-batches, which are padded on the
right and so need no mask: PyTorch then takes its flash attention. Logits are computed for answers only, the
reference is scored beforehand, and activation checkpointing is used only after memory has run out.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MICRO_BATCH_TOKENS, BETA = 4096, 0.1

Example = list[list[int]]  # a prompt, and one answer or two


def micro_batches(batch: list[Example]) -> Iterator[list[int]]:
    def padded(example: Example) -> int:
        return (len(example) - 1) * (len(example[0]) + max(map(len, example[1:])))

    left = sorted(range(len(batch)), key=lambda number: -padded(batch[number]))
    while left:
        count = max(1, MICRO_BATCH_TOKENS // padded(batch[left[0]]))
        yield left[:count]
        left = left[count:]


def logprobs(model, examples: list[Example]) -> torch.Tensor:
    """Sum each answer's log-probs, as [examples, answers]."""
    sides = [(prompt, answer) for prompt, *answers in examples for answer in answers]
    tokens = pad_sequence([torch.tensor(prompt + answer) for prompt, answer in sides], batch_first=True)
    rows = torch.cat([torch.full([len(answer)], row) for row, (_, answer) in enumerate(sides)])
    places = torch.cat([len(prompt) + torch.arange(len(answer)) for prompt, answer in sides])
    tokens, rows, places = (each.to(DEVICE) for each in (tokens, rows, places))
    with torch.autocast(DEVICE, torch.bfloat16):
        hidden = model.get_decoder()(input_ids=tokens, use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(hidden[rows, places - 1])
    each = -cross_entropy(logits.float(), tokens[rows, places], reduction="none")
    return each.new_zeros(len(sides)).index_add(0, rows, each).view(len(examples), -1)


@torch.no_grad()
def score(model, batch: list[Example]) -> torch.Tensor:
    found = torch.empty(len(batch), 2, device=DEVICE)
    for numbers in micro_batches(batch):
        found[numbers] = logprobs(model, [batch[n] for n in numbers])
    return found


def train(model, batches: list[list[Example]], references: list[torch.Tensor] | None) -> list[float]:
    """Return the seconds of each step: of DPO if there are `references`, and else of SFT."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0, fused=True)

    def update(step: int) -> None:
        batch = batches[step]
        optimizer.zero_grad()
        for numbers in micro_batches(batch):
            found = logprobs(model, [batch[n] for n in numbers])
            if references:
                chosen, rejected = (found - references[step][numbers]).T
                loss = -logsigmoid(BETA * (chosen - rejected)).sum() / len(batch)
            else:
                loss = -found.sum() / sum(len(answer) for _, answer in batch)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()

    model.train().gradient_checkpointing_disable()
    try:
        return [seconds(update, step) for step in range(len(batches))]
    except torch.OutOfMemoryError:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return [seconds(update, step) for step in range(len(batches))]


@torch.inference_mode()
def sample(model, prompts: list[list[int]], count: int) -> None:
    padded = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").to(DEVICE)
    inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long(), "pad_token_id": 0}
    model.eval().generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=True, top_k=0)


def seconds(work: Callable, *arguments) -> float:
    began = time.perf_counter()
    work(*arguments)
    getattr(torch, DEVICE).synchronize()
    return time.perf_counter() - began


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    base = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    references = [score(base.to(DEVICE), batch) for batch in job["dpo"]]
    model = get_peft_model(
        base, LoraConfig(r=job["rank"], lora_alpha=job["rank"], target_modules="all-linear")
    )
    result = {"device": DEVICE, "reference": references[0].tolist()}
    result |= {"dpo": train(model, job["dpo"], references), "sft": train(model, job["sft"], None)}
    times = [seconds(sample, model, job["prompts"], job["new_tokens"]) for _ in range(2)]
    print(json.dumps(result | {"sampling_seconds": times[-1]}))


if __name__ == "__main__":
    main()
