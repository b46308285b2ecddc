"""One broker under test: spool, Apache Kafka or the floor, from the same properties and on the same CPU."""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from comparison import STORAGE_AND_SOCKETS, output_of
from launcher import ROOT, Failure, Server, free_ports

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
    # Another spool than that of --spool.
    binary: Path | None = None


class Broker(Server):
    """It runs from `launch` until `kill`, and may be launched again on the same data."""

    def __init__(self, contender: Contender, args: argparse.Namespace, directory: Path) -> None:
        self.contender, self.args, self.directory = contender, args, directory
        # The binary that makes the load and runs the console's commands, whichever broker takes them.
        self.tools: Path = args.spool
        self.topics: set[str] = set()
        self.port, controller_port = free_ports(2)
        self.address = f"127.0.0.1:{self.port}"
        # Later lines win, for both brokers.
        lines = [PROPERTIES.format(port=self.port, controller_port=controller_port), STORAGE_AND_SOCKETS]
        properties = directory / "server.properties"
        properties.write_text("\n".join([*lines, *contender.settings, ""]))
        spool = None if contender.kind == "kafka" else contender.binary or args.spool
        overrides = [f"spool.cores={contender.cores}", *args.override] if spool else []
        super().__init__(contender.name, spool, directory / "broker.log", properties, overrides, directory)
        self.format()

    def command(self) -> list[str]:
        if self.contender.kind == "floor":
            return [str(self.yardstick("floor")), str(self.port), *self.contender.settings]
        return super().command()

    def yardstick(self, name: str) -> Path:
        program = self.tools.with_name(name)
        if not program.is_file():
            raise Failure(f"{program} is not there; run `cargo build --release --features yardsticks`")
        return program

    def launch(self) -> None:
        """Returns once its port is open."""
        # A child inherits the affinity that its parent has at that moment.
        os.sched_setaffinity(0, self.args.cpus[: self.contender.cores])
        self.start()
        os.sched_setaffinity(0, self.args.cpus[-1:])
        self.wait_until_listening(self.port, START_TIMEOUT_SECONDS)

    def console(self, *words: str) -> str:
        return output_of([self.tools, *words, "--bootstrap-server", self.address])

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
        lines = Path(f"/proc/{self.pid}/{file}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def resident_bytes(self) -> int:
        return self.counter("status", "VmRSS") * 1024

    def peak_bytes(self) -> int:
        return self.counter("status", "VmHWM") * 1024

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def cpu_seconds(self) -> float:
        # As clock_getcpuclockid(3) makes it.
        return time.clock_gettime(~self.pid << 3 | 2)


@contextlib.contextmanager
def running(contender: Contender, args: argparse.Namespace) -> Iterator[Broker]:
    with tempfile.TemporaryDirectory(prefix="spool-versus-", dir=args.dir) as name:
        broker = Broker(contender, args, Path(name))
        try:
            broker.launch()
            yield broker
        except Failure as failure:
            if not broker.log.exists() or broker.log_tail() in str(failure):
                raise
            raise Failure(f"{failure}\nThe log of {broker} ends:\n{broker.log_tail()}") from None
        finally:
            # Its data is about to be deleted, so a clean shutdown would only cost time.
            broker.kill()
