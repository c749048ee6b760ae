"""A verl step up to its advantages. Generation is scripted, and no model is loaded.

verl's own code scores the rollouts, puts them in the queue, samples, pads and reorders them.
"""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import hydra
import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ, PPOTrainerSync

import casi
from casi.trainers.verl import value_reward
from tests.trainers import world

# A group is its rollouts, a rollout its rows, and a row its actions. Groups differ in size.
GROUPS = {
    "q1": [
        [["red", "blue", "junk"]],
        [["blue"], ["junk", "跑👟"]],
        [[]],
        [["red", "red", "junk"]],
    ],
    "q2": [[["junk", "red"]], [["跑👟"], [], ["blue", "junk"]], [["blue"]]],
}
TOOL_OUTPUT = "<search>red</search>"
OVERRIDES = [
    "algorithm.adv_estimator=grpo",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.n=4",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]


def configuration(*overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [*OVERRIDES, *overrides])


def row(actions):
    return world.written(actions, tool_output=TOOL_OUTPUT)


def score(shaper):
    def compute_score(ground_truth, extra_info, **_):
        [snapshot] = casi.Retriever(world.search).capture([extra_info["searches"]], [world.LABELS])
        return value_reward(shaper, snapshot, query=ground_truth)

    return compute_score


def sampled_batch(trainer, compute_score):
    """The batch as `_compute_advantage` gets it, on two data-parallel ranks."""
    trainer.tokenizer, trainer.global_steps = world.TOKENIZER, 1
    trainer.actor_rollout_wg = SimpleNamespace(_dispatch_info={"actor": [0, 1]})
    asyncio.run(_roll_out(trainer.config, compute_score))
    batch, _ = trainer.replay_buffer.sample(1, "train", len(GROUPS))
    batch = trainer._balance_batch(batch, metrics={})
    return put_column(batch, "old_log_probs", column(batch, "rollout_log_probs"))


def put_column(batch, field, rows):
    tensors = [torch.tensor(rows[key]) for key in batch.keys]
    fields = {field: torch.nested.as_nested_tensor(tensors, layout=torch.jagged)}
    return tq.kv_batch_put(batch.keys, batch.partition_id, TensorDict(fields, [len(batch)]))


def column(batch, field):
    data = tq.kv_batch_get(batch.keys, batch.partition_id, [field])[field]
    return {key: each.tolist() for key, each in zip(batch.keys, data.unbind(), strict=True)}


def without_models(address, report):
    """Stands in for what needs GPUs, in the actor that loads the shaper. Returns the shaper."""

    def fit(trainer, _):
        metrics = {"mode": trainer.trainer_mode}
        trainer._compute_advantage(sampled_batch(trainer, score(shaper)), metrics)
        Path(report).write_text(json.dumps(metrics))

    shaper = world.shaper(address)
    for name in "init", "get_llm_client", "get_teacher_client", "get_reward_handles":
        setattr(PPOTrainerSync, name, lambda _: None)
    AgentLoopManagerTQ.create = lambda **_: None
    PPOTrainerSync.fit = fit
    return shaper


async def _roll_out(config, compute_score):
    manager = NaiveRewardManager(config, world.TOKENIZER, compute_score)
    worker = object.__new__(AgentLoopWorkerTQ.__ray_actor_class__)
    worker.processor, worker.distillation_enabled, worker.mm_processor_kwargs = None, False, {}
    worker.reward_loop_worker_handles = [
        SimpleNamespace(compute_score=SimpleNamespace(remote=manager.run_single))
    ]
    for uid, rollouts in GROUPS.items():
        for session, rows in enumerate(rollouts):
            searches = [action for actions in rows for action in actions]
            await worker._agent_loop_postprocess(
                [_output(actions, searches) for actions in rows],
                validate=False,
                uid=uid,
                session_id=session,
                global_steps=1,
                data_source="world",
                reward_model={"ground_truth": uid},
            )
        tag = {"is_prompt": True, "status": "finished", "global_steps": 1}
        await tq.async_kv_put(key=uid, partition_id="train", tag=tag)


def _output(actions, searches):
    ids, _, mask = row(actions).tolist()
    return AgentLoopOutput(
        prompt_ids=[1, 2],
        response_ids=ids,
        response_mask=mask,
        response_logprobs=[-1.0] * len(ids),
        metrics=AgentLoopMetrics(),
        extra_fields={"searches": searches},
    )
