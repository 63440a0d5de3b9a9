"""Sample the memory, CPU and GPU of Tune's running trials, on every node, also between their results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_loggers.core import machine
from tune_loggers.core.machine import Sampler, SystemSample
from tune_loggers.core.problems import ignoring
from tune_loggers.integrations import ray_private

_TIMEOUT_SECONDS = 10


class Monitor:
    """Takes rounds of samples in a thread, so that Tune's loop never waits. A failure loses only those samples.

    The driver's node is sampled directly. Any other gets an actor that needs no CPU, and only while a trial runs
    there, so that the node can be scaled down.
    """

    def __init__(self, every: float) -> None:
        self._every, self._due = every, monotonic() + every
        self._thread = ThreadPoolExecutor(1, "tune_loggers")
        self._round: Future[dict[Any, SystemSample]] | None = None
        self._sampler = Sampler()
        self._actors: dict[str, Any] = {}  # by node id

    def has_work(self) -> bool:
        """Whether a round is due, or has ended."""
        return self._round.done() if self._round else monotonic() >= self._due

    def new_samples(self, running: Iterable[Any]) -> dict[Any, SystemSample]:
        """Call this when it `has_work`. It returns the samples of the round that has ended, or else begins a round."""
        if finished := self._round:
            self._round = None
            return finished.result()
        self._due = monotonic() + self._every
        self._round = self._thread.submit(self._sample, {trial: ray_private.actor_id(trial) for trial in running})
        return {}

    def _sample(self, actor_ids: dict[Any, str | None]) -> dict[Any, SystemSample]:
        trials: dict[str, dict[int, Any]] = defaultdict(dict)  # by node id and process id
        for trial, actor_id in actor_ids.items():
            if place := actor_id and ray_private.node_and_pid(actor_id):
                trials[place[0]][place[1]] = trial
        for node in self._actors.keys() - trials.keys():
            ray.kill(self._actors.pop(node))
        return {trials[node][pid]: one for node, samples in self._by_node(trials) for pid, one in samples.items()}

    def _by_node(self, pids: dict[str, dict[int, Any]]) -> Iterator[tuple[str, dict[int, SystemSample]]]:
        own = ray.get_runtime_context().get_node_id()
        asked = {self._actor_on(node).sample.remote(list(pids[node])): node for node in pids if node != own}
        if own in pids:
            yield own, self._sampler.sample(list(pids[own]))
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_TIMEOUT_SECONDS)[0] if asked else ():
            try:
                yield asked[answer], ray.get(answer)
            except ray.exceptions.RayError:  # The next round starts another.
                ray.kill(self._actors.pop(asked[answer]))

    def _actor_on(self, node: str) -> Any:
        if node not in self._actors:
            cloudpickle.register_pickle_by_value(machine)  # Only the driver needs this package.
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            actor_class: Any = ray.remote(Sampler)
            self._actors[node] = actor_class.options(num_cpus=0, scheduling_strategy=there).remote()
        return self._actors[node]

    def close(self) -> None:
        self._thread.shutdown()
        while self._actors:
            with ignoring(Exception):
                ray.kill(self._actors.popitem()[1])
