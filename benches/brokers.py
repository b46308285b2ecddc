"""One broker under test: spool, Apache Kafka or the floor, from the same properties and on the same CPU."""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common import SMALL, STORAGE_AND_SOCKETS, bench, output_of, say
from launcher import ROOT, Failure, Server, free_ports

START_TIMEOUT_SECONDS = 600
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
group.initial.rebalance.delay.ms=0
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
    # Its spool.sync, whatever --sync says.
    sync: str | None = None


class Broker(Server):
    """It runs from `launch` until `kill`, and may be launched again on the same data."""

    def __init__(self, contender: Contender, args: argparse.Namespace, directory: Path) -> None:
        self.contender, self.args, self.directory = contender, args, directory
        # The binary that makes the load and runs the console's commands, whichever broker takes them.
        self.tools: Path = args.spool
        self.port, controller_port = free_ports(2)
        self.address = f"127.0.0.1:{self.port}"
        # Later lines win, for both brokers.
        lines = [PROPERTIES.format(port=self.port, controller_port=controller_port), STORAGE_AND_SOCKETS]
        properties = directory / "server.properties"
        properties.write_text("\n".join([*lines, *contender.settings, ""]))
        spool = None if contender.kind == "kafka" else contender.binary or args.spool
        overrides = [f"spool.cores={contender.cores}", *args.override] if spool else []
        overrides += [f"spool.sync={contender.sync}"] if contender.sync else []
        super().__init__(contender.name, spool, directory / "broker.log", properties, overrides, directory)
        self.format()

    def command(self) -> list[str]:
        if self.contender.kind == "floor":
            floor = self.tools.with_name("floor")
            if not floor.is_file():
                raise Failure(f"{floor} is not there; run `cargo build --release --features yardsticks`")
            return [str(floor), str(self.port), *self.contender.settings]
        return super().command()

    def launch(self) -> None:
        """Returns once its port is open."""
        # A child inherits the affinity that its parent has at that moment.
        os.sched_setaffinity(0, self.args.cpus[: self.contender.cores])
        self.start()
        os.sched_setaffinity(0, self.args.cpus[-1:])
        self.wait_until_listening(self.port, START_TIMEOUT_SECONDS)

    def console(self, *words: str) -> str:
        return output_of([self.tools, *words, "--bootstrap-server", self.address])

    def flags(self, is_named: bool = False) -> list[str]:
        """That point `spool bench` at it."""
        name = f"{self.contender.name}=" if is_named else ""
        data = [] if self.contender.kind == "floor" else [f"--broker-log-dir={self.directory / 'data'}"]
        return [f"--bootstrap-server={name}{self.address}", f"--broker-pid={self.pid}", *data]

    def bench(self, flags: str) -> dict[str, Any]:
        return bench(self.tools, flags, self.flags())

    def warm(self, flags: str, kafka_seconds: float) -> None:
        say(f"warming {self}")
        self.bench(f"{flags} --warmup 0 --duration {kafka_seconds if self.contender.kind == 'kafka' else 2}s")

    def memory_bytes(self, field: Literal["VmRSS", "VmHWM"]) -> int:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024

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


@contextlib.contextmanager
def warmed(contender: Contender, args: argparse.Namespace) -> Iterator[Broker]:
    with running(contender, args) as broker:
        if contender.kind == "kafka":
            broker.warm(f"{SMALL} --connections 8", args.kafka_warmup)
        yield broker
