"""Credit for each turn in slime's search-r1 example. Put this file on PYTHONPATH, and pass:

--custom-reward-post-process-path slime_credit.shape_rewards
--custom-advantage-function-path slime_credit.set_advantages
"""

import functools

import torch
from transformers import AutoTokenizer

import casi
from casi.trainers import Shaper
from casi.trainers.guard import warn_of_dropped_groups


@functools.cache
def start(checkpoint):
    return Shaper(casi.Client.local()), AutoTokenizer.from_pretrained(checkpoint)


def shape_rewards(args, samples):
    """Sees whole groups. Each token's advantage then travels in the place of the reward."""
    if args.dynamic_sampling_filter_path:
        warn_of_dropped_groups("--dynamic-sampling-filter-path")
    shaper, tokenizer = start(args.hf_checkpoint)
    rewards = [each.get_reward_value(args) for each in samples]
    by_group = torch.tensor(rewards, dtype=torch.float).view(-1, args.n_samples_per_prompt)
    plain = (by_group - by_group.mean(1, keepdim=True)) / (by_group.std(1, keepdim=True) + 1e-6)
    shaped = shaper.shape_tokens(
        [each.tokens for each in samples],
        [[0] * (len(each.tokens) - each.response_length) + each.loss_mask for each in samples],
        plain.flatten(),
        groups=[each.group_index for each in samples],
        tokenizer=tokenizer,
        labels=[casi.HoldsAnswer(each.label["ground_truth"]) for each in samples],
    )
    print(shaped.metrics)
    rows = zip(shaped.advantages, samples, strict=True)
    return rewards, [torch.tensor(row[len(row) - each.response_length :]) for row, each in rows]


def set_advantages(args, data):
    """Runs on each trainer rank, which under context parallelism has only a part of each row."""
    from slime.backends.megatron_utils.cp_utils import slice_log_prob_with_cp

    parts = map(
        slice_log_prob_with_cp, data["rewards"], data["total_lengths"], data["response_lengths"]
    )
    data["advantages"] = data["returns"] = [part.to(data["kl"][0].device) for part in parts]
