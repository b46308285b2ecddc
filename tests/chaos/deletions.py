"""Two topics in which records are deleted, to see that no replica brings them back. Only faults write to them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from checks import require
from program import Program

from . import probe, replicas
from .cluster import Cluster, Node
from .history import History
from .loads import REQUEST_TIMEOUT_MS, Topic, sighting
from .tasks import Task

# Tombstones and markers are gone within seconds.
KEYED = Topic(
    "deleted-keys",
    0,
    {"cleanup_policy": "compact", "delete_retention_ms": 200, "max_compaction_lag_ms": 200},
    compacted=True,
)
TRIMMED = Topic("deleted-records", 0, expires=True)
KEYED_PARTITION, TRIMMED_PARTITION = f"{KEYED.name}:0", f"{TRIMMED.name}:0"
# Of each round of writes.
KEYS = 3
TRANSACTION_TIMEOUT_MS = 300_000


def wrong_keys(kept: set[str], reading: History) -> Iterator[str]:
    """Any other key was deleted, or written only by an aborted transaction."""
    last = {record.key: record for _, record in reading.log}
    live = {key for key, record in last.items() if record.number >= 0}
    yield from (f"revived: the key {key} is back" for key in sorted(live - kept))
    yield from (f"lost: the key {key} is gone" for key in sorted(kept - live))


def wrong_range(kept: range, reading: History) -> Iterator[str]:
    """DeleteRecords has removed all before these offsets."""
    offsets = {offset for offset, _ in reading.log}
    if (start := min(offsets | {reading.log_start})) < kept.start:
        yield f"revived: the log starts at offset {start}, and was deleted up to {kept.start}"
    if missing := set(kept) - offsets:
        yield f"lost: offset {min(missing)} is not in the log"


class Deletions:
    topics = (KEYED, TRIMMED)

    def __init__(self, cluster: Cluster, programs: Mapping[str, Program]) -> None:
        self.cluster = cluster
        self.program = programs["librdkafka"]
        self.counts = itertools.count(1)
        self.kept_keys: set[str] = set()
        self.kept_offsets = range(0)

    def start(self) -> None:
        for topic in self.topics:
            self.cluster.create_topic(topic.name, self.cluster.nodes[:1], **topic.settings)

    def task(self, command: str, topic: Topic, events: list[list[str]], **options: object) -> Task:
        options |= {"topic": topic.name, "timeout": REQUEST_TIMEOUT_MS}
        name = f"{command}-{next(self.counts)}"
        return Task(self.program, command, name, options, lambda event, words: events.append([event, *words]))

    def run(self, command: str, topic: Topic, **options: object) -> list[list[str]]:
        events: list[list[str]] = []
        task = self.task(command, topic, events, **options)
        task.leave()
        self.cluster.wait(task.unfinished)
        return events

    @contextlib.contextmanager
    def erasing(self, stale: Node) -> Iterator[None]:
        """On entry `stale` has some keys and an open transaction. On exit the keys are deleted, the transaction
        is aborted, and no running node has a tombstone or a marker left to tell of that."""
        prefix = f"round-{next(self.counts)}"
        doomed = [f"{prefix}-doomed-{number}" for number in range(KEYS)]
        self.run("write", KEYED, keys=",".join([*doomed, f"{prefix}-kept"]))
        self.kept_keys.add(f"{prefix}-kept")
        events: list[list[str]] = []
        aborted = f"{prefix}-aborted"
        transaction = self.task("abort", KEYED, events, key=aborted, lifetime=TRANSACTION_TIMEOUT_MS)

        def unwritten() -> str | None:
            transaction.require_well()
            has_it = ["open"] in events and any(aborted.encode() in batch for batch in batches_of(stale))
            return None if has_it else f"{stale} lacks the key {aborted}"

        self.cluster.wait(unwritten)
        yield
        self.run("write", KEYED, keys=",".join(doomed), tombstones="yes")
        transaction.leave()
        self.cluster.wait(transaction.unfinished)
        self.cluster.wait(partial(self.uncompacted, [*doomed, aborted]))

    def uncompacted(self, keys: Sequence[str]) -> str | None:
        for node in (node for node in self.cluster.nodes if node.process):
            for batch in batches_of(node):
                if replicas.is_marker(batch) or any(key.encode() in batch for key in keys):
                    return f"{node} has not compacted {KEYED_PARTITION} past delete.retention.ms"
        return None

    def trim(self) -> None:
        """Moves the log start into the middle of a segment, where only the checkpoint tells of it."""
        self.run("write", TRIMMED, keys=",".join(map(str, range(2 * KEYS))))
        end = self.kept_offsets.stop + 2 * KEYS
        self.kept_offsets = range(end - KEYS, end)
        self.cluster.wait(
            lambda: probe.delete_records(
                self.cluster.leader_address(TRIMMED_PARTITION), TRIMMED_PARTITION, end - KEYS
            )
        )

    def wrong(self, partition: str) -> Iterator[str]:
        def unsettled() -> None:
            """A new leader answers ListOffsets only once its high watermark covers all that is committed."""
            probe.end_offset(self.cluster.leader_address(partition), partition, stable=False)

        self.cluster.wait(unsettled)
        is_keyed, reading = partition == KEYED_PARTITION, History()
        for event, *words in self.run("read", KEYED if is_keyed else TRIMMED, partitions=1):
            if event == "record":
                reading.log.append(sighting(words))
            else:
                reading.log_start = int(words[1])
        found = wrong_keys(self.kept_keys, reading) if is_keyed else wrong_range(self.kept_offsets, reading)
        return (f"{partition}: {problem}" for problem in found)

    def check_as_leader(self, node: Node, partition: str) -> None:
        """Makes `node` the preferred replica, which the controller elects once it is in sync."""
        order = [each.id for each in (node, *self.cluster.others(node))]
        self.cluster.ask(partial(probe.reassign, partition=partition, replicas=order))

        def unelected() -> str | None:
            for each in self.cluster.nodes:
                if (placement := probe.view(each.host.address).partitions[partition]).leader != node.id:
                    return f"{node} is not elected, and {each} says that {partition} has {placement}"
            return None

        self.cluster.wait(unelected)
        found = list(self.wrong(partition))
        require(not found, "\n".join([f"with {node} as the leader:", *found]))

    def problems(self) -> Iterator[str]:
        yield from self.wrong(KEYED_PARTITION)
        yield from self.wrong(TRIMMED_PARTITION)


def batches_of(node: Node) -> Iterator[bytes]:
    for segment in replicas.segments(node.folder(KEYED_PARTITION)):
        yield from (batch for _, batch in replicas.batches(segment.read_bytes()))
