"""The faults. Each strikes, lasts a while, and undoes itself; it does not wait for the cluster to recover.

A fault draws from a generator of its own, so a seed gives the same kinds and times whatever the cluster does.
"""

import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from . import probe
from .cluster import Cluster, Node, kill, stop
from .loads import Load
from .network import Network
from .probe import CLIENT_PORT, CONTROLLER_PORT

# From far less than the election timeout to more than the session and lag timeouts.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.05, 3.0
OVERLAP_SHARE = 0.35


@dataclass
class Stage:
    cluster: Cluster
    network: Network
    loads: Sequence[Load]
    say: Callable[[str], None]
    dice: random.Random
    # The cluster had recovered from the last fault when this one struck.
    was_whole: bool = True

    def controller(self) -> Node:
        node = self.cluster.controller()
        self.say(f"{node}, the active controller")
        return node

    def leader(self) -> Node:
        """Of a partition of the loads, or any node if that has none."""
        topic = self.dice.choice([topic for load in self.loads for topic in load.topics])
        number = self.dice.randrange(len(self.cluster.nodes))
        leader = self.cluster.ask(probe.view).partitions[f"{topic.name}:{number}"].leader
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

    def await_writes(self) -> None:
        since = time.monotonic()
        for load in self.loads:
            self.cluster.wait(partial(load.unwritten, since))

    def recover(self) -> None:
        # A write needs the nodes to agree, so after one their views are not from before the fault.
        self.await_writes()
        self.cluster.wait(self.cluster.unwhole)
        for load in self.loads:
            load.catch_up()


def crash(stage: Stage, node: Node) -> None:
    kill(node)
    stage.linger_with_two()
    node.start()


def kill_leader(stage: Stage) -> None:
    crash(stage, stage.leader())


def kill_controller(stage: Stage) -> None:
    crash(stage, stage.controller())


def kill_all(stage: Stage) -> None:
    nodes = stage.cluster.nodes
    kill(*nodes)
    for node in stage.dice.sample(nodes, len(nodes)):
        time.sleep(stage.dice.uniform(0, 0.7))
        node.start()


def kill_successor(stage: Stage) -> None:
    """A second node dies as the first returns, before that one can have learnt what it must truncate."""
    first = stage.leader()
    second = stage.peer(first)
    kill(first)
    time.sleep(stage.dice.uniform(0, 1))
    kill(second)
    first.start()
    stage.linger()
    second.start()


def freeze(stage: Stage) -> None:
    node = stage.victim()
    node.signal(signal.SIGSTOP)
    stage.linger_with_two()
    node.signal(signal.SIGCONT)


def isolate(stage: Stage) -> None:
    """From its peers only, so that clients go on writing to a leader that is being replaced."""
    node = stage.victim()
    stage.network.cut(node.host, [other.host for other in stage.cluster.others(node)])
    stage.linger()


def unplug(stage: Stage) -> None:
    """From its peers, and its replies to clients are lost. Their requests arrive, so retries are duplicates."""
    node = stage.victim()
    stage.network.cut(node.host, [other.host for other in stage.cluster.others(node)])
    stage.network.block(node.host, stage.network.clients)
    stage.linger_with_two()


def lose_replies(stage: Stage) -> None:
    """The leader commits records, and dies before any client hears of it."""
    node = stage.leader()
    stage.network.block(node.host, stage.network.clients)
    time.sleep(stage.dice.uniform(0.1, 0.5))
    kill(node)
    stage.network.heal()
    stage.linger_with_two()
    node.start()


def cut_link(stage: Stage) -> None:
    node = stage.victim()
    stage.network.cut(node.host, [stage.peer(node).host])
    stage.linger()


def one_way(stage: Stage) -> None:
    """A node can call its peers but not be called, or the reverse."""
    node, is_deaf = stage.victim(), stage.dice.random() < 0.5
    stage.say("cannot be called" if is_deaf else "cannot call")
    for other in stage.cluster.others(node):
        source, target = (other, node) if is_deaf else (node, other)
        stage.network.block_calls(source.host, target.host, [CLIENT_PORT, CONTROLLER_PORT])
    stage.linger()


def block_port(stage: Stage, port: int, verdict: str = "drop") -> None:
    node = stage.victim()
    for other in stage.cluster.others(node):
        stage.network.block_calls(node.host, other.host, [port], verdict)
        stage.network.block_calls(other.host, node.host, [port], verdict)
    stage.linger()


def cut_controller_port(stage: Stage) -> None:
    block_port(stage, CONTROLLER_PORT)


def cut_replication_port(stage: Stage) -> None:
    block_port(stage, CLIENT_PORT)


def refuse(stage: Stage) -> None:
    """A firewall resets a live node's connections, so that it looks dead to its peers."""
    node = stage.victim()
    for other in stage.cluster.others(node):
        for source, target in ((node, other), (other, node)):
            stage.network.block(source.host, target.host, "tcp flags & rst == 0", "reject with tcp reset")
    stage.linger()


def wipe(stage: Stage) -> None:
    node = stage.victim()
    kill(node)
    node.wipe()
    stage.linger_with_two()
    node.start()


def rolling_restart(stage: Stage) -> None:
    for node in stage.dice.sample(stage.cluster.nodes, len(stage.cluster.nodes)):
        stage.cluster.wait(stage.cluster.unwhole)
        stage.say(str(node))
        stop(node)
        node.start()


Fault = Callable[[Stage], None]
FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        kill_leader,
        kill_controller,
        kill_all,
        kill_successor,
        freeze,
        isolate,
        unplug,
        lose_replies,
        cut_link,
        one_way,
        cut_controller_port,
        cut_replication_port,
        refuse,
        wipe,
        rolling_restart,
    )
}
# Without a whole cluster, the first may take the only copy of a record, and the second has to wait anyway.
NEED_WHOLE = (wipe, rolling_restart)


@dataclass(frozen=True)
class Step:
    kind: str
    seed: int
    # How long after the end of the fault before it this one strikes. None: once the cluster has recovered.
    overlap_seconds: float | None


def plan(seed: int, kinds: Sequence[str]) -> Iterator[Step]:
    """Deals the kinds like cards, so that even a short run has each of them."""
    dice = random.Random(seed)
    while True:
        for kind in dice.sample(kinds, len(kinds)):
            overlaps = dice.random() < OVERLAP_SHARE and FAULTS[kind] not in NEED_WHOLE
            yield Step(kind, dice.getrandbits(64), dice.uniform(0, 0.5) if overlaps else None)
