"""`python -m casi.trainers.verl` takes the place of `python -m verl.trainer.main_ppo`.

It is a command, not a plug-in, because verl swallows a plug-in's failure to load, and a variable
may not reach Ray's workers. Either way the job would train on as plain GRPO.
"""

from __future__ import annotations

from typing import Any

import hydra
import ray
from verl.trainer.main_ppo import TaskRunnerV1, run_ppo
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, trainer_base
from verl.utils.config import validate_config
from verl.utils.device import auto_set_device
from verl.utils.import_utils import load_class_from_fqn

from casi.trainers.verl.failures import with_reporting_workers
from casi.trainers.verl.trainer import check_config, with_credit


class TaskRunner(TaskRunnerV1.__ray_actor_class__):  # type: ignore[misc]
    """Runs in the actor that builds the trainer, which is where the trainer must be replaced."""

    def run(self, config: Any) -> None:
        mode = config.trainer.v1.trainer_mode
        trainer_base.TRAINER_REGISTRY[mode] = with_credit(trainer_base.get_trainer_cls(mode))
        super().run(config)

    def init_agent_loop_manager(self) -> None:
        name = self.config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
        manager = load_class_from_fqn(name, "AgentLoopManager") if name else AgentLoopManagerTQ
        self.agent_loop_manager = with_reporting_workers(manager).create(  # type: ignore[attr-defined]
            config=self.config,
            llm_client=self.trainer.get_llm_client(),
            teacher_client=self.trainer.get_teacher_client(),
            reward_loop_worker_handles=self.trainer.get_reward_handles(),
        )


def launch(config: Any) -> None:
    check_config(config)  # before a cluster is started
    auto_set_device(config)
    validate_config(config, need_reference_policy(config), need_critic(config))
    run_ppo(config, task_runner_class=ray.remote(TaskRunner))


if __name__ == "__main__":
    hydra.main("pkg://verl.trainer.config", "ppo_trainer", version_base=None)(launch)()
