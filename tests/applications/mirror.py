"""Moves producers and a consumer group from Kafka to spool and back with MirrorMaker 2, under load."""

import argparse
import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import confluent_kafka as kafka  # type: ignore[import-not-found]
from checks import require
from confluent_kafka import admin
from launcher import ROOT, Failure, free_ports

from .cluster import UNANSWERED
from .programs import BUILT, JAVA
from .traffic import PARTITIONS, PLAIN, TRANSACTIONAL, Partition, Progress, Reader, Side, Writer
from .trial import say, work_until

# docs/migration.md has the same, with longer intervals.
SETTINGS = """\
clusters={source},{target}
{source}.bootstrap.servers={source_servers}
{target}.bootstrap.servers={target_servers}
{source}->{target}.enabled=true
replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy
{source}.consumer.isolation.level=read_committed
sync.group.offsets.enabled=true
emit.heartbeats.enabled=false
tasks.max=2
replication.factor={target_nodes}
checkpoints.topic.replication.factor={target_nodes}
offset-syncs.topic.replication.factor={source_nodes}
{target}.config.storage.replication.factor={target_nodes}
{target}.offset.storage.replication.factor={target_nodes}
{target}.status.storage.replication.factor={target_nodes}
refresh.topics.interval.seconds=2
refresh.groups.interval.seconds=2
sync.topic.configs.interval.seconds=2
emit.checkpoints.interval.seconds=1
sync.group.offsets.interval.seconds=1
offset.flush.interval.ms=1000
plugin.discovery=service_load
"""
EXACTLY_ONCE = """\
{target}.exactly.once.source.support=enabled
dedicated.mode.enable.internal.rest=true
listeners=http://127.0.0.1:{port}
"""
# How much each partition takes between two steps of a move.
STRETCH = 2000


class Migration:
    """It has one thread. The clients work whenever it waits."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args = args
        self.folder = folder
        self.written: Counter[Partition] = Counter()
        self.consumed = Progress()
        self.clients: dict[str, Writer | Reader] = {}
        self.mirror: subprocess.Popen[bytes] | None = None

    def turn(self) -> None:
        require(not self.mirror or self.mirror.poll() is None, "MirrorMaker has exited")
        for client in self.clients.values():
            client.turn()

    def wait(self, obstacle: Callable[[], str | None]) -> None:
        work_until(self.turn, obstacle)

    def catch_up(self, *readers: Progress, more: int = 0) -> None:
        """Waits until the readers have all that is written by now, and `more` records of each partition."""
        goal = Counter({partition: self.written[partition] + more for partition in PARTITIONS})

        def obstacle() -> str | None:
            lacking = [dict(goal - reader.next) for reader in readers]
            return f"the readers lack {lacking}" if any(lacking) else None

        self.wait(obstacle)

    def begin(self, side: Side) -> None:
        side.create(PLAIN, 3, {"retention.ms": "86400000", "max.message.bytes": "200000"})
        side.create(TRANSACTIONAL, 1, {"compression.type": "zstd"})
        side.create("profiles", 2, {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0.25"})
        # The logs start late, so an offset that was copied and not translated would lose records.
        producer = kafka.Producer(side.settings)
        for topic, index in PARTITIONS * STRETCH:
            producer.produce(topic, "deleted", partition=index)
        producer.flush()
        ends = [kafka.TopicPartition(*each, kafka.OFFSET_END) for each in PARTITIONS]
        for deleted in side.admin.delete_records(ends).values():
            deleted.result()
        self.clients = {
            "writer": Writer(side, self.written, self.args.rate),
            "group": Reader(side, self.consumed, is_member=True),
        }
        self.catch_up(self.consumed, more=STRETCH)

    @contextlib.contextmanager
    def mirroring(self, source: Side, target: Side) -> Iterator[None]:
        settings = self.folder / f"to-{target.name}.properties"
        settings.write_text(
            (SETTINGS + EXACTLY_ONCE * self.args.exactly_once).format(
                source=source.name,
                target=target.name,
                source_servers=source.bootstrap,
                target_servers=target.bootstrap,
                source_nodes=len(source.brokers),
                target_nodes=len(target.brokers),
                port=free_ports(1)[0],
            )
        )
        main_class = "org.apache.kafka.connect.mirror.MirrorMaker"
        with settings.with_suffix(".log").open("wb") as log:
            command = [*JAVA, f"--class-path={BUILT}/mirror/jars/*", main_class, str(settings)]
            self.mirror = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield
        finally:
            self.mirror.kill()
            self.mirror.wait()
            self.mirror = None

    def await_topics(self, source: Side, target: Side) -> None:
        def obstacle() -> str | None:
            due, found = source.topics(), target.topics()
            return None if found == due else f"{target.name} has the topics {found}, and not {due}"

        self.wait(obstacle)

    def change_topics(self, source: Side, target: Side) -> None:
        """Changes the topics while they are mirrored."""
        count = source.topics()["profiles"][0] + 1
        source.admin.create_partitions([admin.NewPartitions("profiles", count)])["profiles"].result()
        source.alter(PLAIN, "retention.ms", f"{count}00000000")
        source.create(f"born-on-{source.name}", 1, {"segment.ms": "3600000"})
        self.wait(lambda: None if source.topics()["profiles"][0] == count else "the partition is not added")
        self.await_topics(source, target)

    def move_group(self, target: Side, audit: Reader) -> None:
        """Moves the consumer group to `target`. The producers stay on the old cluster."""
        self.clients.pop("group").close()

        def obstacle() -> str | None:
            offsets = target.committed()
            for partition in PARTITIONS:
                due, offset = self.consumed.next[partition], offsets.get(partition)
                if offset is None:
                    return f"the group has no offset for {partition} on {target.name}"
                later = (number for at, number in audit.numbers[partition].items() if at >= offset)
                if due - next(later, 0) > STRETCH:
                    return f"the group's offset for {partition} on {target.name} is only {offset}"
            return None

        self.wait(obstacle)
        self.clients["group"] = Reader(target, self.consumed, is_member=True)
        self.catch_up(self.consumed, more=STRETCH)

    def move(self, source: Side, target: Side) -> None:
        copied, repeats = Progress(), self.consumed.repeats
        with self.mirroring(source, target):
            self.await_topics(source, target)
            audit = self.clients["audit"] = Reader(target, copied, is_member=False)
            self.catch_up(copied, self.consumed)
            say(f"{target.name} has the topics, their settings, and {copied.next.total()} records")
            self.change_topics(source, target)
            say("a new topic, a new partition and a changed setting have followed")
            spool = source if source.name == "spool" else target
            with spool.brokers[0].stopped(signal.SIGKILL):
                self.catch_up(copied, self.consumed, more=STRETCH)
            self.catch_up(copied, self.consumed, more=STRETCH)
            say("the mirror has gone on through kill -9 of a broker of spool")
            self.move_group(target, audit)
            say(f"the group has moved, lost nothing, and had {self.consumed.repeats - repeats} records again")
            self.clients.pop("writer").close()
            self.catch_up(copied)
        require(copied.next == self.written, f"{target.name} has {copied.next}, and not {self.written}")
        require(not (self.args.exactly_once and copied.repeats), f"{copied.repeats} records are there twice")
        say(f"{target.name} has all {self.written.total()} records, {copied.repeats} of them twice")
        self.clients["writer"] = Writer(target, self.written, self.args.rate)
        self.catch_up(copied, self.consumed, more=STRETCH)
        self.clients.pop("audit").close()
        say(f"the producers have moved to {target.name}")

    def empty(self, side: Side) -> None:
        """Deletes the topics, or mirroring back would append a second copy of every record."""
        for deleted in side.admin.delete_topics(list(side.topics())).values():
            deleted.result()
        self.wait(lambda: f"{side.name} is not empty" if side.topics() or side.committed() else None)

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            old, new = Side(stack, self.folder, None, 1), Side(stack, self.folder, self.args.spool, 3)
            self.begin(old)
            self.move(old, new)
            self.empty(old)
            self.move(new, old)
            self.clients.pop("writer").close()
            self.catch_up(self.consumed)
            self.clients.pop("group").close()
            for broker in old.brokers + new.brokers:
                broker.require_running()
        say(f"passed: the group had each of {self.written.total()} records, in order")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/mirror-maker.sh", description=__doc__)
    add = parser.add_argument
    add("--rate", type=int, default=2000, metavar="N", help="records a second (default: 2000)")
    add("--exactly-once", action="store_true", help="mirror in transactions, and allow no record twice")
    add("--keep", action="store_true", help="keep the logs and the data of a run that passes too")
    add(
        "--spool",
        type=Path,
        default=ROOT / "target/debug/spool",
        metavar="BIN",
        help="default: the debug build",
    )
    args = parser.parse_args()
    if args.rate < 200:
        parser.error("--rate must be at least 200")
    if not args.spool.is_file():
        parser.error(f"{args.spool} is not there; run `cargo build`, or give --spool")
    args.spool = args.spool.resolve()
    folder = Path(tempfile.mkdtemp(prefix="spool-mirror-")).resolve()
    say(f"in {folder}")
    try:
        Migration(args, folder).run()
    except (Failure, *UNANSWERED) as failure:
        sys.exit(f"FAILED: {failure}\nThe logs and the data are in {folder}")
    if not args.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    # So that SIGTERM ends the nodes and MirrorMaker too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
