"""What the clients do during the faults. A load starts its own tasks, and judges its own history."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from checks import require
from program import Program

from . import history, probe
from .cluster import Cluster
from .history import History, Record, Sighting
from .tasks import Task

REQUEST_TIMEOUT_MS = 1500
PARTITIONS = 3


@dataclass(frozen=True)
class Topic:
    name: str
    # Records a second from each client.
    rate: int
    settings: dict[str, object] = field(default_factory=dict)
    codec: str = "none"
    compacted: bool = False
    expires: bool = False
    # Every so many records one has a key of its own, so that each segment keeps something through compaction.
    unique_every: int = 0

    @property
    def partitions(self) -> list[str]:
        return [f"{self.name}:{number}" for number in range(PARTITIONS)]


class Load(Protocol):
    @property
    def topics(self) -> tuple[Topic, ...]: ...

    def start(self) -> None: ...

    def unwritten(self, since: float) -> str | None:
        """Names a writer with no acknowledgement for anything that it sent after that time."""

    def read_up_to(self, partition: str) -> int | None:
        """The offset before which no reader will read again. None if the load has no reader there."""

    def catch_up(self) -> None:
        """With the cluster whole: waits for the readers, and checks what can be checked by now."""

    def finish(self) -> None:
        """Ends the tasks, and reads what the cluster holds."""

    def problems(self) -> Iterator[str]: ...

    def summary(self) -> str: ...


def sighting(words: list[str]) -> Sighting:
    _partition, offset, key, producer, number = words[:5]
    return Sighting(int(offset), Record(key, producer, int(number)))


def end_tasks(cluster: Cluster, tasks: list[Task]) -> None:
    for task in tasks:
        task.leave()
    for task in tasks:
        cluster.wait(task.unfinished)


class Ledger:
    """Each client writes numbered records to each topic, and has a group of two that reads along."""

    topics = (
        Topic("events", 240, {"segment_bytes": 256 << 10}, codec="lz4"),
        Topic(
            "compacted",
            120,
            {"segment_bytes": 32 << 10, "cleanup_policy": "compact", "min_cleanable_dirty_ratio": 0.1},
            compacted=True,
            unique_every=101,
        ),
        # So short that a replica which was away finds its log wholly before the leader's start.
        Topic("expiring", 120, {"segment_bytes": 32 << 10, "retention_bytes": 64 << 10}, expires=True),
    )

    def __init__(self, cluster: Cluster, programs: Mapping[str, Program]) -> None:
        self.cluster = cluster
        self.programs = programs
        self.histories: dict[str, History] = {}
        self.producers: list[Task] = []
        self.members: list[Task] = []
        # When the newest acknowledged record was sent, by producer and partition.
        self.sent: dict[tuple[str, str], float] = {}

    def start(self) -> None:
        for topic in self.topics:
            for partition in self.cluster.create_topic(
                topic.name, self.cluster.nodes[:PARTITIONS], **topic.settings
            ):
                groups = [] if topic.expires else self.programs
                self.histories[partition] = History(
                    topic.compacted,
                    topic.expires,
                    consumed={group: [] for group in groups},
                    commits={group: [] for group in groups},
                )
                self.sent |= {(f"{client}-{topic.name}", partition): 0 for client in self.programs}
        followed = ",".join(topic.name for topic in self.topics if not topic.expires)
        for client, program in self.programs.items():
            for topic in self.topics:
                options = self.options(topic) | {"rate": topic.rate, "keys": 20, "codec": topic.codec}
                options["unique"] = topic.unique_every
                self.producers.append(
                    Task(program, "produce", f"{client}-{topic.name}", options, self.hear_producer)
                )
            for member in (1, 2):
                options = {"group": client, "topics": followed, "timeout": REQUEST_TIMEOUT_MS}
                listener = partial(self.hear_member, client)
                self.members.append(Task(program, "join", f"{client}-member-{member}", options, listener))
        self.cluster.watchers += [task.require_well for task in self.producers + self.members]

    def options(self, topic: Topic) -> dict[str, object]:
        return {"topic": topic.name, "partitions": PARTITIONS, "timeout": REQUEST_TIMEOUT_MS}

    def hear_producer(self, _event: str, words: list[str]) -> None:
        acknowledged = sighting(words)
        self.histories[words[0]].acknowledged.append(acknowledged)
        self.sent[acknowledged.record.producer, words[0]] = time.monotonic() - float(words[5]) / 1000

    def hear_member(self, group: str, event: str, words: list[str]) -> None:
        if event == "record":
            self.histories[words[0]].consumed[group].append(sighting(words))
        else:
            self.histories[words[0]].commits[group].append(int(words[1]))

    def hear_reader(self, event: str, words: list[str]) -> None:
        if event == "record":
            self.histories[words[0]].log.append(sighting(words))
        else:
            self.histories[words[0]].log_start = int(words[1])

    def unwritten(self, since: float) -> str | None:
        for (producer, partition), sent in self.sent.items():
            if sent < since:
                return f"{producer} has written nothing new to {partition}"
        return None

    def read_up_to(self, partition: str) -> int | None:
        return self.histories[partition].committed() if partition in self.histories else None

    def catch_up(self) -> None:
        for group in self.programs:
            commits = {name: each.commits.get(group, [])[-1:] for name, each in self.histories.items()}
            stored = self.cluster.ask(partial(probe.committed_offsets, group=group))
            forgotten = list(history.forgotten(group, commits, stored))
            require(not forgotten, "\n".join(forgotten))
        ends = {
            name: max(offset for offset, _ in each.acknowledged[-500:])
            for name, each in self.histories.items()
        }

        def behind() -> str | None:
            for name, each in self.histories.items():
                for group, offsets in each.commits.items():
                    if not offsets or offsets[-1] <= ends[name]:
                        return f"the group {group} has not committed past offset {ends[name]} of {name}"
            return None

        self.cluster.wait(behind)

    def finish(self) -> None:
        end_tasks(self.cluster, self.producers)
        self.catch_up()
        end_tasks(self.cluster, self.members)
        for topic in self.topics:
            reader = Task(
                self.programs["librdkafka"],
                "read",
                f"reader-{topic.name}",
                self.options(topic),
                self.hear_reader,
            )
            self.cluster.wait(reader.unfinished)

    def problems(self) -> Iterator[str]:
        for name, each in self.histories.items():
            yield from (f"{name}: {problem}" for problem in history.problems(each))

    def summary(self) -> str:
        histories = self.histories.values()
        acknowledged = sum(len(each.acknowledged) for each in histories)
        read = sum(len(seen) for each in histories for seen in each.consumed.values())
        commits = sum(len(offsets) for each in histories for offsets in each.commits.values())
        compacted = sum(len(each.acknowledged) - len(each.log) for each in histories if each.compacted)
        expired = sum(each.log_start for each in histories)
        return (
            f"{acknowledged:,} records acknowledged, of which {compacted:,} were compacted away and "
            f"{expired:,} expired; {read:,} read by groups; {commits:,} offsets committed"
        )
