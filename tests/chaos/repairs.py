"""The damage that faults have done, and whether the brokers have repaired it. It goes by their files."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher import Failure

from . import probe, replicas
from .cluster import Cluster
from .damage import Span
from .loads import Topic

# Comparing whole logs is work, on cores that the nodes need too.
PAUSE_SECONDS = 0.3


@dataclass(frozen=True)
class Harm:
    node: int
    description: str
    # What a flip has made of the bytes.
    flipped: Span | None = None


def disagreements(
    data: Mapping[int, Path], partition: str, topics: Iterable[Topic], end: int | None = None
) -> Iterator[str]:
    name = partition.rpartition(":")[0]
    unlisted = Topic(name, 0, compacted=name.startswith("__"))
    topic = next((topic for topic in topics if topic.name == name), unlisted)
    return replicas.problems(data, partition, topic.compacted, topic.expires, end)


def traces(
    data: Mapping[int, Path], partition: str, topics: Iterable[Topic], harms: Iterable[Harm], end: int
) -> Iterator[str]:
    """Equal replicas do not prove a repair: a flipped record may be one that the other replicas have compacted away."""
    for harm in harms:
        if harm.flipped and harm.flipped.is_in(replicas.folder(data[harm.node], partition)):
            yield f"node {harm.node} still has the flipped bit"
    try:
        yield from disagreements(data, partition, topics, end)
    except Failure as failure:
        yield str(failure)


class Repairs:
    def __init__(self, cluster: Cluster, topics: Iterable[Topic]) -> None:
        self.cluster = cluster
        self.topics = list(topics)
        # By partition, until it is seen to be repaired.
        self.harms: dict[str, list[Harm]] = {}
        self.ever_flipped: set[str] = set()
        self.repaired = 0

    def add(self, partition: str, harm: Harm) -> None:
        self.harms.setdefault(partition, []).append(harm)
        if harm.flipped:
            self.ever_flipped.add(partition)

    def pending(self) -> list[str]:
        return list(self.harms)

    def obstacle(self, partition: str) -> str | None:
        end = probe.end_offset(self.cluster.leader_address(partition), partition, stable=False)
        data = {node.id: node.data for node in self.cluster.nodes}
        if trace := next(traces(data, partition, self.topics, self.harms[partition], end), None):
            time.sleep(PAUSE_SECONDS)
            return trace
        for node in self.cluster.nodes:
            if count := probe.damaged_replicas(node.host.address):
                return f"{node} knows of {count} damaged replicas"
        return self.cluster.why_degraded()

    def unrepaired(self, partition: str) -> str | None:
        done = "; ".join(harm.description for harm in self.harms[partition])
        reason = self.obstacle(partition)
        return reason and f"unrepaired: {partition}, after this: {done}. Now {reason}"

    def wait(self, partition: str) -> None:
        self.cluster.wait(partial(self.unrepaired, partition))
        self.repaired += len(self.harms.pop(partition))

    def problems(self, damage_met: Iterable[str]) -> Iterator[str]:
        for partition in sorted(set(damage_met) - self.ever_flipped):
            yield f"{partition}: corrupt: a consumer met a bad batch, and no fault had flipped a bit there"

    def summary(self) -> str:
        return f"{self.repaired} damaged replicas repaired"
