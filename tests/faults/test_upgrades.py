"""What a running job sees when its server is restarted with other evaluators."""

import pytest

import casi
from harness import workload
from harness.servers import CasiServer

PACED, GATED = (workload.evaluator_flags(each)[1] for each in (workload.Paced, workload.Gated))


def restart(server, default, *evaluators):
    server.stop()
    server.flags = [part for each in evaluators for part in ("--evaluator", each)]
    server.flags += ["--default-evaluator", default]
    server.start()


def test_a_job_ends_only_if_an_evaluator_that_it_uses_changes():
    def used(name=None):
        return client.assign(workload.group(0, evaluator=name)).options.evaluator

    with CasiServer("--evaluator", PACED) as server, casi.Client(server.address) as client:
        used()
        restart(server, "old", f"new={GATED}", f"old={PACED}")
        assert [used(), used("new"), used("builtin"), used()] == ["old", "new", "builtin", "old"]

        restart(server, "new", f"new={GATED}", f"old={GATED}")
        assert used("new") == "new"
        for name in (None, "old"):
            with pytest.raises(casi.ServerChangedError, match=r"was Paced@1.* now Gated@1"):
                used(name)
