"""A stream through two replicas on one Redis, while each of the three is stopped in turn."""

import itertools
import signal
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import casi
from harness import workload
from harness.servers import CasiServer, RedisServer, wait_until


def restart(process, signal_number):
    process.stop(signal_number)
    process.start()


def pause(process, seconds):
    process.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.process.send_signal(signal.SIGCONT)


FAULTS = {
    "SIGKILL replica 1": lambda replicas, redis: restart(replicas[0], signal.SIGKILL),
    "SIGKILL replica 2": lambda replicas, redis: restart(replicas[1], signal.SIGKILL),
    "SIGTERM replica 1": lambda replicas, redis: restart(replicas[0], signal.SIGTERM),
    "SIGTERM replica 2": lambda replicas, redis: restart(replicas[1], signal.SIGTERM),
    "SIGKILL Redis": lambda replicas, redis: restart(redis, signal.SIGKILL),
    "pause Redis": lambda replicas, redis: pause(redis, 3),
    "flush Redis": lambda replicas, redis: redis.client.flushall(),
    "pause replica 1": lambda replicas, redis: pause(replicas[0], 15),
}


class Saboteur:
    """Brings on each fault once both replicas are serving the stream again."""

    def __init__(self, replicas, redis):
        self.replicas, self.redis = replicas, redis
        self.latest = "none"

    def run(self, faults):
        self._await_both_replicas()
        for self.latest in faults:
            FAULTS[self.latest](self.replicas, self.redis)
            self._await_both_replicas()

    def _await_both_replicas(self):
        for replica in self.replicas:
            goal = served(replica) + 150  # more than a window, so the stream has moved on
            wait_until(lambda replica=replica, goal=goal: served(replica) > goal, 120)


def served(replica):
    return replica.metric("casi_groups_total", status="ok")


def paced(seeds, rate):
    for seed in seeds:
        yield seed
        if rate:
            time.sleep(1 / rate)


def disturbed_run(least_groups, faults, flags, rate=None):
    """The results' numbers, and the longest wait between results after each fault."""
    results, stalls = [], defaultdict(float)
    with (
        RedisServer() as redis,
        CasiServer("--redis-url", redis.url, *flags) as one,
        CasiServer("--redis-url", redis.url, *flags) as two,
        casi.Client([one.address, two.address], timeout=60) as client,
        ThreadPoolExecutor() as pool,
    ):
        saboteur = Saboteur([one, two], redis)
        sabotage = pool.submit(saboteur.run, faults)
        seeds = itertools.takewhile(
            lambda seed: seed < least_groups or not sabotage.done(), itertools.count()
        )
        previous = time.monotonic()
        for result in client.stream(map(workload.group, paced(seeds, rate))):
            now = time.monotonic()
            stalls[saboteur.latest] = max(stalls[saboteur.latest], now - previous)
            previous = now
            results.append(workload.numbers(result))
        sabotage.result()
    return results, stalls


def undisturbed_run(groups, flags):
    with CasiServer(*flags) as server, casi.Client(server.address) as client:
        return list(map(workload.numbers, client.stream(map(workload.group, range(groups)))))
