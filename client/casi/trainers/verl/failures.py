"""Carries casi's errors from verl's rollout workers to its trainer.

verl logs what a reward function raises and drops the rollout. It then trains on the rest, or with
refilling on, tries new prompts for ever. So a worker leaves the error in the queue, and the trainer
looks for one whenever it polls.
"""

from __future__ import annotations

from typing import Any

import ray
import transfer_queue as tq

import casi.errors
import casi.trainers.verl.agent_loop  # so that each worker has casi's `tool_agent`
from casi.errors import CasiError

_PARTITION, _KEY = "casi", "error"


class ReportingWorker:
    """Goes before an `AgentLoopWorkerTQ`."""

    async def _run_agent_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super()._run_agent_loop(*args, **kwargs)  # type: ignore[misc]
        except CasiError as raised:
            error = getattr(raised, "cause", raised)  # Ray wraps what a reward worker raises
            tag = {"kind": type(error).__name__, "message": str(error)}
            await tq.async_kv_put(key=_KEY, partition_id=_PARTITION, tag=tag)
            raise


def with_reporting_workers(manager: type) -> type:
    """A subclass of a verl `AgentLoopManager`."""

    class ReportingManager(manager):  # type: ignore[misc]
        async def _init_agent_loop_workers(self) -> None:
            worker = self.agent_loop_workers_class.__ray_actor_class__  # type: ignore[has-type]
            reporting = type(worker.__name__, (ReportingWorker, worker), {})
            self.agent_loop_workers_class = ray.remote(reporting)
            await super()._init_agent_loop_workers()

    return ReportingManager


def raise_when_polled(replay_buffer: Any) -> None:
    """Makes a verl `ReplayBuffer` raise a worker's error, before it samples or refills."""
    poll = replay_buffer._sync_metadata_from_transfer_queue

    def poll_and_raise() -> None:
        poll()
        if tag := replay_buffer.partitions.get(_PARTITION, {}).get(_KEY):
            tq.kv_clear(keys=[_KEY], partition_id=_PARTITION)
            raise getattr(casi.errors, tag["kind"], CasiError)(tag["message"])

    replay_buffer._sync_metadata_from_transfer_queue = poll_and_raise
