"""The faults of processes and of the network. Each strikes, lasts a while, and undoes itself; it does not wait for
the cluster to recover.

A fault draws from a generator of its own, so a seed gives the same kinds and times whatever the cluster does.
"""

import signal
import time

from .cluster import Node, kill, stop
from .probe import CLIENT_PORT, CONTROLLER_PORT
from .stage import Stage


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
    """Cuts a node off from its peers only, so that clients go on writing to a leader that is being replaced."""
    node = stage.victim()
    stage.network.cut(node.host, [other.host for other in stage.cluster.others(node)])
    stage.linger()


def unplug(stage: Stage) -> None:
    """Cuts a node off from its peers, and drops its replies to clients, so that their retries are duplicates."""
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


def rolling_restart(stage: Stage) -> None:
    for node in stage.dice.sample(stage.cluster.nodes, len(stage.cluster.nodes)):
        stage.cluster.wait(stage.cluster.why_degraded)
        stage.say(str(node))
        stop(node)
        node.start()
