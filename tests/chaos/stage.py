"""What a fault acts on, and how the run waits for the cluster to recover from it."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from .backups import Backups
from .cluster import Cluster, Node
from .deletions import Deletions
from .loads import Load, Topic
from .network import Network
from .repairs import Repairs

# From far less than the election timeout to more than the session and lag timeouts.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.05, 3.0


def recover(cluster: Cluster, loads: Sequence[Load]) -> None:
    # A write needs the nodes to agree, so after one their views are not from before the fault.
    await_writes(cluster, loads)
    cluster.wait(cluster.why_degraded)
    for load in loads:
        load.catch_up()


def await_writes(cluster: Cluster, loads: Sequence[Load]) -> None:
    since = time.monotonic()
    for load in loads:
        cluster.wait(partial(load.unwritten, since))


@dataclass
class Stage:
    cluster: Cluster
    network: Network
    loads: Sequence[Load]
    deletions: Deletions
    repairs: Repairs
    backups: Backups
    say: Callable[[str], None]
    dice: random.Random
    # The cluster had recovered from the last fault when this one struck.
    was_whole: bool = True
    # A node was wiped, or a partition had only two replicas, and the cluster has not recovered since.
    lacks_copies: bool = False

    @property
    def topics(self) -> list[Topic]:
        """The topics that are written to all the time."""
        return [topic for load in self.loads for topic in load.topics]

    def controller(self) -> Node:
        node = self.cluster.controller()
        self.say(f"{node}, the active controller")
        return node

    def leader(self) -> Node:
        """The leader of some partition of the loads, or any node if that has none."""
        topic = self.dice.choice(self.topics)
        number = self.dice.randrange(len(self.cluster.nodes))
        leader = self.cluster.placement(f"{topic.name}:{number}").leader
        node = self.cluster.nodes[leader - 1 if leader > 0 else number]
        self.say(f"{node}, for {topic.name}:{number}")
        return node

    def victim(self) -> Node:
        return self.controller() if self.dice.random() < 0.4 else self.leader()

    def peer(self, node: Node) -> Node:
        peer = self.dice.choice(self.cluster.others(node))
        self.say(f"and {peer}")
        return peer

    def linger(self) -> None:
        time.sleep(self.dice.uniform(SHORTEST_SECONDS, LONGEST_SECONDS))

    def linger_with_two(self) -> None:
        """Two healthy nodes are enough, so at times the fault lasts until they prove it."""
        if self.dice.random() < 0.5 and self.was_whole:
            self.await_writes()
            self.say("the other two take writes")
        else:
            self.linger()

    def read_up_to(self, partition: str) -> int | None:
        offsets = (load.read_up_to(partition) for load in self.loads)
        return min((offset for offset in offsets if offset is not None), default=None)

    def await_writes(self) -> None:
        await_writes(self.cluster, self.loads)

    def recover(self) -> None:
        recover(self.cluster, self.loads)
        self.was_whole, self.lacks_copies = True, False

    def await_copies(self, *partitions: str) -> None:
        """Waits until any one replica of each partition may be destroyed: every acknowledged record has two intact copies.

        Faults that destroy nothing leave that true, so they need not be waited out.
        """
        harmed = [partition for partition in partitions if partition in self.repairs.pending()]
        if (harmed or self.lacks_copies) and not self.was_whole:
            self.recover()
        for partition in harmed:
            self.repairs.wait(partition)

    def await_all_copies(self) -> None:
        self.await_copies(*self.repairs.pending())
