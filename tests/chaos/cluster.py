"""Nodes of spool or of Apache Kafka, from the same settings. All are brokers, and the first three also vote."""

import contextlib
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from checks import require
from launcher import PATIENCE_SECONDS, Failure, Server

from . import probe, replicas
from .network import Host
from .probe import CLIENT_PORT, CONTROLLER_PORT

T = TypeVar("T")

PROPERTIES = """\
process.roles={roles}
node.id={id}
controller.quorum.voters={voters}
listeners={listeners}
controller.listener.names=CONTROLLER
log.dirs={data}
"""
VOTERS = REPLICAS = 3
# What spool does with no settings, and Kafka and spool 0.1.0 only when told.
REPLICATION = f"default.replication.factor={REPLICAS}\nmin.insync.replicas=2\n"


class Node(Server):
    def __init__(self, node_id: int, host: Host, folder: Path, spool: Path | None) -> None:
        self.id = node_id
        self.host = host
        self.data = folder / f"node-{node_id}"
        self.settings = self.data.with_suffix(".properties")
        log = self.data.with_suffix(".log")
        super().__init__(f"node {node_id}", spool, log, self.settings, wrapper=host.enter)

    def folder(self, partition: str) -> Path:
        return replicas.folder(self.data, partition)

    def wipe(self) -> None:
        assert not self.process
        shutil.rmtree(self.data)

    def note_threads(self) -> None:
        """Saves what each of its threads is doing, since a node that hangs logs nothing."""
        assert self.process
        with self.log.with_suffix(".threads").open("w") as notes:
            for thread in Path(f"/proc/{self.process.pid}/task").glob("*"):
                for name in ("stat", "schedstat", "syscall", "stack"):
                    with contextlib.suppress(OSError):
                        notes.write((thread / name).read_text())


def kill(*nodes: Node) -> None:
    for node in nodes:
        node.signal(signal.SIGKILL)
    for node in nodes:
        node.reap()


def stop(*nodes: Node) -> None:
    for node in nodes:
        node.signal(signal.SIGTERM)
    for node in nodes:
        status = node.reap()
        # When faults overlap it may still be starting, and then stops at once.
        was_starting = status == 1 and "stopping at once on SIGTERM" in node.log_tail()
        require(
            status == node.clean_status or was_starting,
            f"{node} exited with status {status} on SIGTERM:\n{node.log_tail()}",
        )


class Cluster:
    def __init__(
        self,
        hosts: Sequence[Host],
        folder: Path,
        spool: Path | None,
        settings: str,
        replication: str = REPLICATION,
    ) -> None:
        """Runs the given spool, or else Apache Kafka."""
        self.nodes = [Node(node_id, host, folder, spool) for node_id, host in enumerate(hosts, 1)]
        self.voters = self.nodes[:VOTERS]
        self.ids = frozenset(node.id for node in self.nodes)
        self.settings = replication + settings
        self.bootstrap = ",".join(f"{host.address}:{CLIENT_PORT}" for host in hosts)
        # Each raises a Failure when something beside the nodes has gone wrong.
        self.watchers: list[Callable[[], None]] = []
        for node in self.nodes:
            self.configure(node)

    def configure(self, node: Node) -> None:
        roles, listeners = "broker", f"PLAINTEXT://{node.host.address}:{CLIENT_PORT}"
        if node in self.voters:
            roles += ",controller"
            listeners += f",CONTROLLER://{node.host.address}:{CONTROLLER_PORT}"
        voters = ",".join(f"{voter.id}@{voter.host.address}:{CONTROLLER_PORT}" for voter in self.voters)
        own = PROPERTIES.format(roles=roles, id=node.id, voters=voters, listeners=listeners, data=node.data)
        node.settings.write_text(own + self.settings)

    def start(self) -> None:
        for node in self.nodes:
            node.format()
            node.start()
        self.wait(self.why_degraded)

    def close(self) -> None:
        for node in self.nodes:
            if node.process:
                node.note_threads()
                node.kill()

    def others(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if other is not node]

    def wait(self, obstacle: Callable[[], str | None]) -> None:
        """Waits until `obstacle` returns None, also through failed requests. A node's crash ends the wait."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            for node in self.nodes:
                if node.process:
                    node.require_running()
            for watcher in self.watchers:
                watcher()
            try:
                reason = obstacle()
            except probe.UNANSWERED as error:
                reason = f"a question to a broker fails: {error}"
            if reason is None:
                return
            require(time.monotonic() < deadline, f"after {PATIENCE_SECONDS} s, {reason}")
            time.sleep(0.05)

    def ask(self, question: Callable[[str], T]) -> T:
        """Asks the running nodes in order, and returns the first answer."""
        answers: list[T] = []

        def obstacle() -> str | None:
            reason = "no node runs"
            for node in (node for node in self.nodes if node.process):
                try:
                    answers.append(question(node.host.address))
                    return None
                except probe.UNANSWERED as error:
                    reason = f"no node answers, and the last is {node}: {error}"
            return reason

        self.wait(obstacle)
        return answers[0]

    def controller(self) -> Node:
        return self.nodes[self.ask(probe.quorum).leader - 1]

    def placement(self, partition: str) -> probe.Placement:
        return self.ask(probe.view).partitions[partition]

    def leader_address(self, partition: str) -> str:
        """The address of the partition's leader. Without one, that of any node, which refuses the request."""
        return self.nodes[max(self.placement(partition).leader, 1) - 1].host.address

    def create_topic(self, name: str, leaders: Sequence[Node], **settings: object) -> list[str]:
        """Makes a partition for each leader, on it and the next two. In a setting's name, `_` is a dot."""
        placed = [
            [(leader.id + step - 1) % len(self.ids) + 1 for step in range(REPLICAS)] for leader in leaders
        ]
        named = {key.replace("_", "."): value for key, value in settings.items()}
        try:
            probe.create_topic(self.nodes[0].host.address, name, placed, named)
        except probe.UNANSWERED as error:
            raise Failure(f"cannot create {name}: {error}") from None
        partitions = [f"{name}:{number}" for number in range(len(leaders))]

        def unknown() -> str | None:
            known = all(
                probe.view(node.host.address).partitions.keys() >= set(partitions) for node in self.nodes
            )
            return None if known else f"not every node knows of {name}"

        self.wait(unknown)
        return partitions

    def why_degraded(self) -> str | None:
        """Why the cluster could not yet lose any one node with its disk."""
        for node in self.nodes:
            view = probe.view(node.host.address)
            if view.brokers != self.ids:
                return f"{node} knows only the brokers {sorted(view.brokers)}"
            for partition, placement in view.partitions.items():
                is_in_sync = placement.isr == set(placement.replicas) and len(placement.isr) == REPLICAS
                if not is_in_sync or placement.leader not in self.ids:
                    return f"{node} says that {partition} has {placement}"
        quorum = probe.quorum(self.nodes[0].host.address)
        voters = {node.id for node in self.voters}
        is_complete = quorum.voters.keys() == voters and quorum.observers.keys() == self.ids - voters
        if not is_complete or min(quorum.voters.values()) <= 0:
            return f"the quorum is {quorum}"
        return None
