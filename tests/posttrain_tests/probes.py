"""What Stepwell computes on `probe_pairs`, to be held against transformers."""

import zlib

import jax
import numpy as np

from posttrain import Sampling
from posttrain.nn import devices, logprobs, models
from posttrain.planning.packing import pack
from posttrain.sampling.sampler import Prompt, Sampler
from tests.posttrain_tests.tiny import GREEDY_TOKENS, plan_for, probe_pairs


def greedy_answers(folder):
    """The model's answers to the prompts, with no stop token."""
    pairs, greedy = probe_pairs(), Sampling(GREEDY_TOKENS, temperature=0)
    prompts = [Prompt(pairs[n].prompt, [(0,)]) for n in range(len(pairs))]
    with devices.use_mesh():
        sampler = Sampler(folder, greedy, "float32", [], str, longest_prompt=14, prompts=len(prompts))
        return [
            each.tokens for [each] in sampler.sample(models.load_policy(folder, None, "float32"), prompts)
        ]


def logprobs_and_gradients(frozen, trained):
    """Each answer's log-prob, in packed rows, and the gradient of their sum under transformers' names."""
    plan, pairs = plan_for(trained, jax.device_count()), probe_pairs()
    forward = logprobs.ForwardConfig(plan.precision, plan.attention)

    def total(trained, frozen, rows):
        each = logprobs.by_slot(logprobs.answer_logprobs(frozen, trained, rows, forward), 2)
        return each.sum(), each

    found, gradients, differentiate = np.empty((len(pairs), 2)), {}, jax.jit(jax.grad(total, has_aux=True))
    for each in pack([pairs[n] for n in range(len(pairs))], plan.training):
        gradient, values = differentiate(trained, frozen, devices.shard_batch(each.rows))
        each.scatter(np.asarray(values), found)
        weights = models.to_hf_weights(gradient)
        gradients = {name: gradients.get(name, 0) + weights.read(name) for name in weights.shapes}
    return found, gradients


def sketch(tensors, size=4):
    """Project tensors on a few random directions: a short record, in which any error shows."""
    return sum(
        np.random.RandomState(zlib.crc32(name.encode())).normal(size=(size, each.size)) @ each.ravel()
        for name, each in tensors.items()
    )
