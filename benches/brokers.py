"""One broker under test: spool, Apache Kafka or the floor, from the same properties and on the same CPU."""

import argparse
import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from comparison import KAFKA_SCRIPT, ROOT, STORAGE_AND_SOCKETS, Failure, output_of

START_TIMEOUT_SECONDS = 600
PARTITIONS_AT_ONCE = 5000
# One thread of each kind is Kafka's best on one core. spool ignores the keys that it has no use for.
PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
log.dirs=data
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
num.network.threads=1
num.io.threads=1
group.coordinator.threads=1
group.coordinator.append.linger.ms=0
add.partitions.to.txn.retry.backoff.ms=1
log.cleaner.backoff.ms=100
socket.listen.backlog.size=4096
"""
LATENCY_SETTINGS = tuple(
    line for line in (ROOT / "tuning/latency.properties").read_text().splitlines() if line[:1].isalpha()
)


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Literal["spool", "kafka", "floor"] = "spool"
    # For the floor, its arguments.
    settings: tuple[str, ...] = ()
    cores: int = 1


class Broker:
    """It runs from `launch` until `kill`, and may be launched again on the same data."""

    def __init__(self, contender: Contender, args: argparse.Namespace, directory: Path) -> None:
        self.contender, self.args, self.directory = contender, args, directory
        self.spool: Path = args.spool
        self.topics: set[str] = set()
        self.port, controller_port = free_ports()
        self.address = f"127.0.0.1:{self.port}"
        # Later lines win, for both brokers.
        lines = [PROPERTIES.format(port=self.port, controller_port=controller_port), STORAGE_AND_SOCKETS]
        (directory / "server.properties").write_text("\n".join([*lines, *contender.settings, ""]))
        if contender.kind == "kafka":
            output_of([KAFKA_SCRIPT, "format", directory / "server.properties"], directory)

    def command(self) -> Sequence[str | Path]:
        if self.contender.kind == "kafka":
            return [KAFKA_SCRIPT, "server", "server.properties"]
        if self.contender.kind == "floor":
            return [self.yardstick("floor"), str(self.port), *self.contender.settings]
        settings = [f"spool.cores={self.contender.cores}", *self.args.override]
        # spool would take the caller's KAFKA_* variables for settings.
        return ["env", "-i", self.spool, "serve", "server.properties", *(f"--override={s}" for s in settings)]

    def yardstick(self, name: str) -> Path:
        program = self.spool.with_name(name)
        if not program.is_file():
            raise Failure(f"{program} is not there; run `cargo build --release --features yardsticks`")
        return program

    def launch(self) -> None:
        """Returns once its port is open."""
        command = self.command()
        # A child inherits the affinity that its parent has at that moment.
        os.sched_setaffinity(0, self.args.cpus[: self.contender.cores])
        with (self.directory / "broker.log").open("ab") as log:
            self.started = time.time()
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        os.sched_setaffinity(0, self.args.cpus[-1:])
        while self.process.poll() is None and time.time() < self.started + START_TIMEOUT_SECONDS:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.002)
        raise Failure("it did not start")

    def kill(self) -> None:
        if hasattr(self, "process"):
            self.process.kill()
            self.process.wait()

    def console(self, *words: str) -> str:
        return output_of([self.spool, *words, "--bootstrap-server", self.address])

    def create(self, topic: str, partitions: int = 1, *settings: str) -> None:
        """Unless it has been made already. It grows in steps, since Kafka refuses 10,000 partitions at once."""
        if topic in self.topics:
            return
        self.topics.add(topic)
        first, *later = *range(PARTITIONS_AT_ONCE, partitions, PARTITIONS_AT_ONCE), partitions
        self.console("topics", "create", topic, f"--partitions={first}", *(f"--config={s}" for s in settings))
        for count in later:
            self.console("topics", "alter", topic, f"--partitions={count}")

    @contextlib.contextmanager
    def topic(self, *settings: str) -> Iterator[str]:
        """A topic of one partition, for as long as it is needed."""
        name = f"topic-{time.monotonic_ns()}"
        self.create(name, 1, *settings)
        yield name
        self.console("topics", "delete", name)

    def segments(self, topic: str) -> list[Path]:
        return sorted((self.directory / "data" / f"{topic}-0").glob("*.log"))

    def counter(self, file: str, name: str) -> int:
        """The number on a line of a file in /proc."""
        lines = Path(f"/proc/{self.process.pid}/{file}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def resident_bytes(self) -> int:
        return self.counter("status", "VmRSS") * 1024

    def peak_bytes(self) -> int:
        return self.counter("status", "VmHWM") * 1024

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def cpu_seconds(self) -> float:
        # As clock_getcpuclockid(3) makes it.
        return time.clock_gettime(~self.process.pid << 3 | 2)


@contextlib.contextmanager
def running(contender: Contender, args: argparse.Namespace) -> Iterator[Broker]:
    with tempfile.TemporaryDirectory(prefix="spool-versus-", dir=args.dir) as name:
        broker = Broker(contender, args, Path(name))
        try:
            broker.launch()
            yield broker
        except Failure as failure:
            tail = (broker.directory / "broker.log").read_text(errors="replace").splitlines()[-15:]
            raise Failure("\n".join([str(failure), f"The log of {contender.name} ends:", *tail])) from None
        finally:
            # Its data is about to be deleted, so a clean shutdown would only cost time.
            broker.kill()


def free_ports() -> tuple[int, int]:
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]
