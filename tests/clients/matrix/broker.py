"""Nodes of spool or of Apache Kafka on loopback, started from the same settings, that restart in place."""

import contextlib
import os
import random
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from checks import HEARTBEAT_MS, PATIENCE_SECONDS, SESSION_MS, expect, require, wait
from clients import ROOT

KAFKA_SCRIPT = str(ROOT / "scripts" / "kafka.sh")

PROPERTIES = """\
process.roles=broker,controller
node.id={node}
controller.quorum.voters={voters}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
log.dirs={data}
auto.create.topics.enable=false
default.replication.factor={replicas}
min.insync.replicas={min_isr}
leader.imbalance.check.interval.seconds=1
offsets.topic.replication.factor={replicas}
offsets.topic.num.partitions=5
transaction.state.log.replication.factor={replicas}
transaction.state.log.min.isr={min_isr}
transaction.state.log.num.partitions=5
group.initial.rebalance.delay.ms=0
group.consumer.heartbeat.interval.ms={heartbeat}
group.consumer.min.heartbeat.interval.ms={heartbeat}
group.consumer.session.timeout.ms={session}
group.consumer.max.session.timeout.ms={session}
"""


def free_ports(count: int) -> list[int]:
    """Ports below the kernel's ephemeral range, which no outgoing connection takes during a restart."""
    ports: list[int] = []
    for port in random.sample(range(15000, 25000), 1000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            break
    require(len(ports) == count, "found no free port")
    return ports


class Broker:
    def __init__(
        self, folder: Path, spool: Path | None, node: int, port: int, controllers: list[int]
    ) -> None:
        """Starts the given spool, or else Apache Kafka. `controllers` has the port of each node, from node 1."""
        self.node = node
        self.port = port
        self.log = folder / f"broker-{node}.log"
        settings = folder / f"server-{node}.properties"
        settings.write_text(
            PROPERTIES.format(
                node=node,
                voters=",".join(f"{id}@127.0.0.1:{each}" for id, each in enumerate(controllers, 1)),
                port=port,
                controller_port=controllers[node - 1],
                data=folder / f"data-{node}",
                replicas=len(controllers),
                min_isr=len(controllers) // 2 + 1,
                # librdkafka gives up on a heartbeat after one interval, and never asks for the assignment that
                # it missed. In a cluster, such a reply waits for the followers.
                heartbeat=HEARTBEAT_MS if len(controllers) == 1 else 5 * HEARTBEAT_MS,
                session=SESSION_MS,
            )
        )
        if spool:
            # With two shards, a group's coordinator is often on another core than its member's connection.
            self.command = [str(spool), "serve", str(settings), "--override", "spool.cores=2"]
            # spool would take the caller's KAFKA_* variables for settings.
            self.environment = {"PATH": os.environ["PATH"]}
            self.clean_exit = 0
        else:
            subprocess.run([KAFKA_SCRIPT, "format", settings], check=True, stdout=subprocess.DEVNULL)
            self.command = [KAFKA_SCRIPT, "server", str(settings)]
            self.environment = {"KAFKA_OPTS": "-XX:TieredStopAtLevel=1"} | dict(os.environ)
            self.clean_exit = 128 + signal.SIGTERM
        self.process = self.spawn()

    def spawn(self) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command, stdout=log, stderr=log, env=self.environment)

    def wait_until_listening(self) -> None:
        def obstacle() -> str | None:
            self.require_running()
            with socket.socket() as probe:
                return "the broker does not listen" if probe.connect_ex(("127.0.0.1", self.port)) else None

        wait(obstacle)

    def require_running(self) -> None:
        require(
            self.process.poll() is None, f"broker {self.node} exited with status {self.process.returncode}"
        )

    @contextlib.contextmanager
    def stopped(self, how: signal.Signals) -> Iterator[None]:
        self.require_running()
        self.process.send_signal(how)
        status = self.process.wait(PATIENCE_SECONDS)
        if how == signal.SIGTERM:
            expect("the broker's exit status", status, self.clean_exit)
        yield
        self.process = self.spawn()
        self.wait_until_listening()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def start_brokers(
    stack: contextlib.ExitStack, folder: Path, spool: Path | None, ports: list[int]
) -> list[Broker]:
    """A cluster that listens, until `stack` closes. `ports` has one for each node's clients, then the controllers'."""
    nodes = len(ports) // 2
    brokers = [
        stack.enter_context(contextlib.closing(Broker(folder, spool, node, port, ports[nodes:])))
        for node, port in enumerate(ports[:nodes], 1)
    ]
    for broker in brokers:
        broker.wait_until_listening()
    return brokers
