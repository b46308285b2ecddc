"""The faults that `cluster_versus_kafka.py` puts a cluster through, under a load. Each leaves it whole again."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from chaos import probe
from chaos.cluster import Cluster, Node, kill, stop
from chaos.network import Network
from common import SMALL, bench, say
from launcher import Failure

# A producer that sends again what fails. Each node leads one of its partitions.
WRITER = (
    "produce --producers 1 --linger 0 --keys 1000 --partitions 3 --replicas 3 --rate 200 --spin 0 --warmup 0"
)
# The default broker.heartbeat.interval.ms. A fault falls anywhere in it.
HEARTBEAT_SECONDS = 2
# More than three times the default broker.session.timeout.ms.
OVERLOAD_SECONDS = 30
ROLLING_SECONDS = 90
SPINNERS_PER_CPU = 4


class Rig:
    def __init__(self, name: str, cluster: Cluster, network: Network, spool: Path) -> None:
        self.name, self.cluster, self.network, self.spool = name, cluster, network, spool

    def placements(self) -> list[probe.Placement]:
        partitions = self.cluster.ask(probe.view).partitions
        return [placement for name, placement in partitions.items() if name.startswith("spool-bench-")]

    def why_not_spread(self) -> str | None:
        leaders = {placement.leader for placement in self.placements()}
        return None if leaders == self.cluster.ids else f"the load's leaders are {leaders}"

    @contextlib.contextmanager
    def writing(self, output: Path, seconds: float = 2 * HEARTBEAT_SECONDS) -> Iterator[None]:
        """The load ends once its last record is acknowledged, however long after `seconds` that is."""
        self.cluster.wait(self.cluster.why_degraded)
        self.cluster.wait(lambda: "the last load's topic is there" if self.placements() else None)
        flags = [
            f"--duration={seconds}s",
            f"--name={self.name}",
            f"--output={output}",
            "-b",
            self.cluster.bootstrap,
        ]
        command = [str(self.spool), "bench", *WRITER.split(), *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
            try:
                self.cluster.wait(self.why_not_spread)
                time.sleep(1 + random.uniform(0, HEARTBEAT_SECONDS))
                yield
                if load.poll() is not None:
                    raise Failure(f"the load on {self.name} ended before the fault did")
                if load.wait() != 0:
                    raise Failure(f"the load on {self.name} failed")
            finally:
                load.kill()

    def plain_node(self) -> Node:
        return random.choice(self.cluster.others(self.cluster.controller()))

    def kill_leader(self, output: Path, node: Node | None = None) -> None:
        node = node or self.plain_node()
        with self.writing(output):
            kill(node)
        node.start()

    def kill_controller(self, output: Path) -> None:
        self.kill_leader(output, self.cluster.controller())

    def freeze_leader(self, output: Path, node: Node | None = None) -> None:
        node = node or self.plain_node()
        with self.writing(output):
            node.signal(signal.SIGSTOP)
        node.signal(signal.SIGCONT)

    def freeze_controller(self, output: Path) -> None:
        self.freeze_leader(output, self.cluster.controller())

    def cut_leader(self, output: Path) -> None:
        node = self.plain_node()
        with self.writing(output):
            others = [self.network.clients, *(each.host for each in self.cluster.others(node))]
            self.network.cut(node.host, others)
        self.network.heal()

    def rolling_restart(self, output: Path) -> None:
        with self.writing(output, ROLLING_SECONDS):
            for node in self.cluster.nodes:
                stop(node)
                node.start()
                self.cluster.wait(self.cluster.why_degraded)

    def epochs(self) -> int:
        """A change of the active controller, or of a leader of the load, raises this by one or more."""
        return self.cluster.ask(probe.quorum).epoch + sum(each.leader_epoch for each in self.placements())

    def overload(self, output: Path) -> None:
        """Processes that spin, beside a load that writes flat out to every node."""
        flags = (
            f"{SMALL} --connections 8 --partitions 3 --replicas 3 --warmup 0 --duration {OVERLOAD_SECONDS}s"
        )
        with self.writing(output, 2 * OVERLOAD_SECONDS):
            before = self.epochs()
            with contextlib.ExitStack() as stack:
                for _ in range(SPINNERS_PER_CPU * len(os.sched_getaffinity(0))):
                    spinner = stack.enter_context(
                        subprocess.Popen([sys.executable, "-c", "while True: pass"])
                    )
                    stack.callback(spinner.kill)
                bench(self.spool, flags, ["-b", self.cluster.bootstrap])
            say(f"{self.name} had {self.epochs() - before} failovers")
