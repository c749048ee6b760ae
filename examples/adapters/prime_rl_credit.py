"""Credit for each turn in prime-rl, where no setting loads an algorithm of your own.

In prime_rl/orchestrator/algo/__init__.py, map "grpo" in ALGORITHM_CLASSES to this class.
"""

from prime_rl.orchestrator.algo.base import iter_trainable_traces
from prime_rl.orchestrator.algo.grpo import GRPOAlgorithm
from prime_rl.orchestrator.algo.routing import assign_advantages, scalar_advantage
from transformers import AutoTokenizer

import casi
from casi.trainers import Shaper


class GRPOWithCredit(GRPOAlgorithm):
    async def setup(self):
        self.shaper = Shaper(casi.Client.local(), patience=1000)  # its steps are single groups
        self.tokenizer = AutoTokenizer.from_pretrained(self.policy_pool.model_name)

    async def score_group(self, episodes):
        await super().score_group(episodes)
        traces = [trace for _, trace in iter_trainable_traces(episodes)]
        masks = [[kept for node in trace.nodes for kept in node.mask] for trace in traces]
        shaped = self.shaper.shape_tokens(
            [[token for node in trace.nodes for token in node.token_ids] for trace in traces],
            masks,
            list(map(scalar_advantage, traces)),
            groups=[0] * len(traces),
            tokenizer=self.tokenizer,
            labels=[casi.HoldsAnswer(trace.task.data.answer) for trace in traces],
            standardised=False,
        )
        for trace, row, mask in zip(traces, shaped.advantages, masks, strict=True):
            assign_advantages(trace, [each for each, kept in zip(row, mask, strict=True) if kept])
