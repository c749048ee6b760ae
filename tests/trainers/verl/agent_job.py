"""A search agent's job in verl's own tool loop. Only the language model's server is scripted.

verl loads this file for its tools and its reward function.
"""

import uuid
from types import SimpleNamespace

import numpy as np
import ray
import transformers
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.utils import tensordict_utils
from verl.workers.rollout.replica import TokenOutput

import casi
from tests.trainers import agent

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FORMATS = {"hermes": agent.json_call, "qwen3_coder": agent.xml_call}
TOOLS = (
    "from verl.tools.function_tool import function_tool\n"
    "from tests.trainers import agent\n"
    "function_tool(agent.search), function_tool(agent.sql)\n"
)


class Library(BaseTool):
    @casi.search_tool
    async def execute(self, instance_id, parameters, **kwargs):
        found = agent.look_up(**parameters)
        return (ToolResponse(text=" ".join(found.texts)), 0.0, {}), found


class ScriptedServer:
    def __init__(self, format):
        self.policy = agent.Policy(agent.tokenizer(TEMPLATE), agent.script(FORMATS[format]))
        self._started = 0

    async def generate(self, prompt_ids, **_):
        ids = self.policy.next_turn(prompt_ids, self._started)
        self._started += self.policy.is_first_turn(prompt_ids)
        return TokenOutput(token_ids=ids)


def exact_match(solution_str, ground_truth, **_):
    return float(solution_str.endswith(*ground_truth["target"]))


def overrides(folder, format="hermes"):
    """Writes the job's files, and returns its settings."""
    agent.tokenizer(TEMPLATE).save_pretrained(folder)
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    rollout = "actor_rollout_ref.rollout"
    return [
        f"actor_rollout_ref.model.path={folder}",
        f"{rollout}.agent.default_agent_loop=tool_agent",
        f"{rollout}.agent.num_workers=1",
        f"{rollout}.response_length=2048",
        f"{rollout}.multi_turn.format={format}",
        f"{rollout}.multi_turn.max_parallel_calls=3",
        "reward.custom_reward_function.path=pkg://tests.trainers.verl.agent_job",
        "reward.custom_reward_function.name=exact_match",
        "data.train_batch_size=1",
        "actor_rollout_ref.actor.ppo_mini_batch_size=1",
        "trainer.n_gpus_per_node=2",
    ]


def prompts(trainer, count=1):
    row = {
        "raw_prompt": [{"role": "user", "content": "What has Red?"}],
        "data_source": "library",
        "reward_model": {"ground_truth": {"target": ["gold"]}},
        "extra_info": {"split": "train", "facts": agent.ANSWERS},
        "index": 0,
    }
    columns = {name: np.fromiter([value] * count, object) for name, value in row.items()}
    columns["uid"] = np.array([str(uuid.uuid4()) for _ in range(count)], object)
    batch = tensordict_utils.get_tensordict(columns)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", trainer.global_steps)
    return batch


def sampled_batch(trainer, manager):
    """What `_step_once` does before the advantages, less what needs a model."""
    trainer.agent_loop_manager, trainer.tokenizer = manager, agent.tokenizer(TEMPLATE)
    trainer.actor_rollout_wg = SimpleNamespace(_dispatch_info={"actor": [0, 1, 2]})
    trainer.global_steps, trainer.replay_buffer.poll_interval = 1, 0.05
    trainer._next_train_batch = lambda count=1: prompts(trainer, count)
    trainer._add_prompts_to_generate(1)
    batch, _ = trainer.replay_buffer.sample(1, "train", 1)
    return trainer._balance_batch(batch, metrics={})


def without_models(fit):
    """Stands in for what needs GPUs, in the trainer's actor. Workers are verl's own actors."""
    PPOTrainerSync.init = PPOTrainerSync.get_teacher_client = lambda _: None
    PPOTrainerSync.get_llm_client = lambda _: ScriptedServer("hermes")
    PPOTrainerSync.get_reward_handles = lambda self: [
        ray.remote(RewardLoopWorker).remote(self.config)
    ]
    PPOTrainerSync.fit = fit
