from posttrain import Sampling
from posttrain.nn import devices, models
from posttrain.sampling.sampler import Prompt, Sampler
from tests.posttrain_tests.tiny import GREEDY_TOKENS, probe_pairs


def greedy_answers(folder):
    """The model's answers to the prompts of `probe_pairs`, with no stop token."""
    pairs, greedy = probe_pairs(), Sampling(GREEDY_TOKENS, temperature=0)
    prompts = [Prompt(pairs[n].prompt, [(0,)]) for n in range(len(pairs))]
    with devices.use_mesh():
        sampler = Sampler(folder, greedy, "float32", [], str, longest_prompt=14, prompts=len(prompts))
        return [
            each.tokens for [each] in sampler.sample(models.load_policy(folder, None, "float32"), prompts)
        ]
