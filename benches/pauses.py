"""How long a fault holds up a Java producer. Each trial has a new topic, and leaves the cluster whole."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from chaos import probe
from chaos.cluster import Cluster, Node, kill, stop
from chaos.network import Network
from chaos.tasks import JAVA, Task
from comparison import SMALL, Result, bench_load
from program import Program

# By default the client would wait 30 s for a silent leader, and hide what the cluster does.
REQUEST_TIMEOUT_MS = 500
RECORDS_PER_SECOND = 200
# The default broker.heartbeat.interval.ms. A fault falls anywhere in it.
HEARTBEAT_SECONDS = 2
# More than three times the default broker.session.timeout.ms.
OVERLOAD_SECONDS = 30
SPINNERS_PER_CPU = 4


class Writer:
    def __init__(self, program: Program, topic: str, partitions: Sequence[str]) -> None:
        # When the newest acknowledged record of each partition was sent.
        self.sent = dict.fromkeys(partitions, 0.0)
        self.longest_ms = 0
        options = {"topic": topic, "partitions": len(partitions), "rate": RECORDS_PER_SECOND, "keys": 1}
        options |= {"codec": "none", "timeout": REQUEST_TIMEOUT_MS}
        self.task = Task(program, "produce", topic, options, self.hear)

    def hear(self, _event: str, words: list[str]) -> None:
        self.longest_ms = max(self.longest_ms, int(words[5]))
        self.sent[words[0]] = time.monotonic() - int(words[5]) / 1000

    def unwritten(self, since: float) -> str | None:
        self.task.require_well()
        return f"{self.task.name} takes no writes" if min(self.sent.values()) < since else None


class Rig:
    def __init__(self, cluster: Cluster, network: Network, folder: Path, spool: Path) -> None:
        self.cluster = cluster
        self.network = network
        self.folder = folder
        self.spool = spool
        self.program = Program(JAVA, cluster.bootstrap, folder)
        self.topics = (f"trial-{number}" for number in itertools.count())

    def close(self) -> None:
        self.program.close()

    @contextlib.contextmanager
    def writing(self, leaders: Sequence[Node]) -> Iterator[Result]:
        """The pause is the longest that a record waits for its acknowledgement."""
        topic = next(self.topics)
        writer = Writer(self.program, topic, self.cluster.create_topic(topic, leaders))
        self.cluster.wait(partial(writer.unwritten, time.monotonic() + 0.5))
        time.sleep(random.uniform(0, HEARTBEAT_SECONDS))
        writer.longest_ms = 0
        result: Result = {"topic": topic}
        yield result
        self.cluster.wait(partial(writer.unwritten, time.monotonic() + 0.1))
        writer.task.leave()
        self.cluster.wait(writer.task.unfinished)
        result["pause_ms"] = writer.longest_ms

    def plain_node(self) -> Node:
        return random.choice(self.cluster.others(self.cluster.controller()))

    def kill_leader(self, node: Node | None = None) -> Result:
        node = node or self.plain_node()
        with self.writing([node]) as result:
            kill(node)
        node.start()
        self.cluster.wait(self.cluster.why_degraded)
        return result

    def kill_controller(self) -> Result:
        return self.kill_leader(self.cluster.controller())

    def freeze_leader(self, node: Node | None = None) -> Result:
        node = node or self.plain_node()
        with self.writing([node]) as result:
            node.signal(signal.SIGSTOP)
        node.signal(signal.SIGCONT)
        self.cluster.wait(self.cluster.why_degraded)
        return result

    def freeze_controller(self) -> Result:
        return self.freeze_leader(self.cluster.controller())

    def cut_leader(self) -> Result:
        node = self.plain_node()
        with self.writing([node]) as result:
            self.network.cut(
                node.host, [self.network.clients, *(each.host for each in self.cluster.others(node))]
            )
        self.network.heal()
        self.cluster.wait(self.cluster.why_degraded)
        return result

    def rolling_restart(self) -> Result:
        with self.writing(self.cluster.nodes) as result:
            for node in self.cluster.nodes:
                stop(node)
                node.start()
                self.cluster.wait(self.cluster.why_degraded)
        return result

    def epochs(self, topic: str) -> int:
        """A change of the active controller, or of a leader of the topic, raises this by one or more."""
        view = self.cluster.ask(probe.view)
        ours = [placement for name, placement in view.partitions.items() if name.startswith(f"{topic}:")]
        return self.cluster.ask(probe.quorum).epoch + sum(placement.leader_epoch for placement in ours)

    def overload(self) -> Result:
        """Processes that spin, beside a load that writes flat out to every node."""
        flags = (
            f"{SMALL} --connections 8 --partitions 3 --replicas 3 --warmup 0 --duration {OVERLOAD_SECONDS}s"
        )
        with self.writing(self.cluster.nodes) as result, contextlib.ExitStack() as stack:
            before = self.epochs(result["topic"])
            for _ in range(SPINNERS_PER_CPU * len(os.sched_getaffinity(0))):
                spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                stack.callback(spinner.kill)
            target = ["--bootstrap-server", self.cluster.bootstrap]
            bench_load(self.spool, [*flags.split(), *target], "overload", self.folder / "overload.json")
        result["failovers"] = self.epochs(result["topic"]) - before
        return result
