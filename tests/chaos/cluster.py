"""Three nodes of spool or of Apache Kafka, each a broker and a controller, from the same settings."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from checks import PATIENCE_SECONDS, Failure, require
from clients import ROOT

from . import probe
from .network import Host, run
from .probe import CLIENT_PORT, CONTROLLER_PORT

T = TypeVar("T")

KAFKA_SCRIPT = str(ROOT / "scripts" / "kafka.sh")
PROPERTIES = """\
process.roles=broker,controller
node.id={id}
controller.quorum.voters={voters}
listeners=PLAINTEXT://{address}:{client_port},CONTROLLER://{address}:{controller_port}
controller.listener.names=CONTROLLER
log.dirs={data}
default.replication.factor=3
min.insync.replicas=2
"""


class Node:
    def __init__(self, node_id: int, host: Host, folder: Path, spool: Path | None) -> None:
        self.id = node_id
        self.host = host
        self.spool = spool
        self.data = folder / f"node-{node_id}"
        self.log = folder / f"node-{node_id}.log"
        self.settings = folder / f"node-{node_id}.properties"
        # None while it is meant to be down.
        self.process: subprocess.Popen[bytes] | None = None

    def __str__(self) -> str:
        return f"node {self.id}"

    @property
    def running(self) -> subprocess.Popen[bytes]:
        assert self.process, f"{self} is down"
        status = self.process.poll()
        if status is not None:
            raise Failure(f"{self} exited by itself with status {status}; its log ends:\n{self.log_tail()}")
        return self.process

    def start(self) -> None:
        assert not self.process
        if not self.spool and not self.data.exists():
            run(KAFKA_SCRIPT, "format", str(self.settings))
        program = [str(self.spool), "serve"] if self.spool else [KAFKA_SCRIPT, "server"]
        with self.log.open("ab") as log:
            command = [*self.host.enter, *program, str(self.settings)]
            # spool would take the caller's KAFKA_* variables for settings.
            environment = {"PATH": os.environ["PATH"]} if self.spool else None
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def signal(self, which: signal.Signals) -> None:
        self.running.send_signal(which)

    def reap(self) -> int:
        assert self.process
        try:
            status = self.process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failure(f"{self} still runs {PATIENCE_SECONDS} s after its signal") from None
        self.process = None
        return status

    def wipe(self) -> None:
        assert not self.process
        shutil.rmtree(self.data)

    def note_threads(self) -> None:
        """What each was doing, since a node that hangs logs nothing."""
        assert self.process
        with self.log.with_suffix(".threads").open("w") as notes:
            for thread in Path(f"/proc/{self.process.pid}/task").glob("*"):
                for name in ("stat", "schedstat", "syscall", "stack"):
                    with contextlib.suppress(OSError):
                        notes.write((thread / name).read_text())

    def log_tail(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])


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
        clean = 0 if node.spool else 128 + signal.SIGTERM
        require(status == clean, f"{node} exited with status {status} on SIGTERM:\n{node.log_tail()}")


class Cluster:
    def __init__(self, hosts: Sequence[Host], folder: Path, spool: Path | None, settings: str) -> None:
        """Of the given spool, or else of Apache Kafka."""
        self.nodes = [Node(node_id, host, folder, spool) for node_id, host in enumerate(hosts, 1)]
        self.ids = frozenset(node.id for node in self.nodes)
        self.bootstrap = ",".join(f"{host.address}:{CLIENT_PORT}" for host in hosts)
        # Each raises a Failure when something beside the nodes has gone wrong.
        self.watchers: list[Callable[[], None]] = []
        voters = ",".join(f"{node.id}@{node.host.address}:{CONTROLLER_PORT}" for node in self.nodes)
        for node in self.nodes:
            own = PROPERTIES.format(
                id=node.id,
                voters=voters,
                address=node.host.address,
                client_port=CLIENT_PORT,
                controller_port=CONTROLLER_PORT,
                data=node.data,
            )
            node.settings.write_text(own + settings)

    def start(self) -> None:
        for node in self.nodes:
            node.start()
        self.wait(self.unwhole)

    def close(self) -> None:
        for node in self.nodes:
            if node.process:
                node.note_threads()
                node.process.kill()
                node.reap()

    def others(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if other is not node]

    def wait(self, obstacle: Callable[[], str | None]) -> None:
        """Until `obstacle` names none. A broker that does not answer it is one; a crash ends the wait."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            _alive = [node.running for node in self.nodes if node.process]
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
        """Of the first running node that answers."""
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

    def create_topic(self, name: str, leaders: Sequence[Node], **settings: object) -> list[str]:
        """With a partition for each leader, on every node. In a setting's name, `_` stands for a dot."""
        replicas = [
            [(leader.id + step - 1) % len(self.ids) + 1 for step in range(len(self.ids))]
            for leader in leaders
        ]
        named = {key.replace("_", "."): value for key, value in settings.items()}
        try:
            probe.create_topic(self.nodes[0].host.address, name, replicas, named)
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

    def unwhole(self) -> str | None:
        """Why the cluster could not yet lose any one node with its disk."""
        for node in self.nodes:
            view = probe.view(node.host.address)
            if view.brokers != self.ids:
                return f"{node} knows only the brokers {sorted(view.brokers)}"
            for partition, placement in view.partitions.items():
                if placement.isr != self.ids or placement.leader not in self.ids:
                    return f"{node} says that {partition} has {placement}"
        quorum = probe.quorum(self.nodes[0].host.address)
        if quorum.voters.keys() != self.ids or quorum.observers or min(quorum.voters.values()) <= 0:
            return f"the quorum is {quorum}"
        return None
