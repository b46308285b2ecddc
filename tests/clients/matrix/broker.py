"""Nodes of spool or of Apache Kafka on loopback, started from the same settings, that restart in place."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from checks import HEARTBEAT_MS, SESSION_MS
from launcher import Server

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


class Broker(Server):
    def __init__(
        self, folder: Path, spool: Path | None, node: int, port: int, controllers: list[int]
    ) -> None:
        """Runs the given spool, or else Apache Kafka. `controllers` has the port of each node, from node 1."""
        self.node = node
        self.port = port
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
        super().__init__(f"broker {node}", spool, folder / f"broker-{node}.log", settings)
        if spool:
            # With two shards, a group's coordinator is often on another core than its member's connection.
            self.overrides = ["spool.cores=2"]
        else:
            self.variables = {"KAFKA_OPTS": os.environ.get("KAFKA_OPTS", "-XX:TieredStopAtLevel=1")}

    @contextlib.contextmanager
    def stopped(self, how: signal.Signals) -> Iterator[None]:
        if how == signal.SIGTERM:
            self.stop()
        else:
            self.signal(how)
            self.reap()
        yield
        self.start()
        self.wait_until_listening(self.port)


def start_brokers(
    stack: contextlib.ExitStack, folder: Path, spool: Path | None, ports: list[int]
) -> list[Broker]:
    """A cluster that listens, until `stack` closes. `ports` has one for each node's clients, then the controllers'."""
    nodes = len(ports) // 2
    brokers = [Broker(folder, spool, node, port, ports[nodes:]) for node, port in enumerate(ports[:nodes], 1)]
    for broker in brokers:
        stack.callback(broker.kill)
        broker.format()
        broker.start()
    for broker in brokers:
        broker.wait_until_listening(broker.port)
    return brokers
