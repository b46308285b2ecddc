"""The load that keeps making topics, with default settings, by writing to them."""

import time
from collections.abc import Iterator, Mapping
from functools import partial

from checks import require
from program import Program

from . import history, probe, replicas
from .cluster import Cluster
from .distant import DistantProducer
from .history import History, Record, Sighting
from .loads import REQUEST_TIMEOUT_MS, Topic, sighting
from .tasks import Task

RECORDS = 10
PRODUCERS = LIBRDKAFKA, DISTANT = "new-librdkafka", "new-distant"


def sightings(producer: str, batches: bytes) -> list[Sighting]:
    """A record's key is its number."""
    stored = replicas.records(list(replicas.batches(batches)))
    return [Sighting(each.offset, Record(each.key.decode(), producer, int(each.key))) for each in stored]


class NewTopics:
    """Two idempotent producers send five batches at once to a partition that its leader may not have opened yet.

    At each recovery the topics that they have done with are read back and deleted.
    """

    topics: tuple[Topic, ...] = ()

    def __init__(self, cluster: Cluster, programs: Mapping[str, Program]) -> None:
        self.cluster = cluster
        self.program = programs["librdkafka"]
        self.tasks: list[Task | DistantProducer] = []
        # By topic, until it has been read back.
        self.histories: dict[str, History] = {}
        self.released: list[str] = []
        # When each producer began its newest topic, and the newest that has all its records.
        self.began = dict.fromkeys(PRODUCERS, 0.0)
        self.filled = dict(self.began)
        self.checked = 0

    def start(self) -> None:
        options = {"records": RECORDS, "timeout": REQUEST_TIMEOUT_MS}
        addresses = [node.host.address for node in self.cluster.nodes]
        self.tasks = [
            Task(self.program, "create", LIBRDKAFKA, options, partial(self.hear, LIBRDKAFKA)),
            DistantProducer(addresses, DISTANT, RECORDS, partial(self.hear, DISTANT)),
        ]
        self.cluster.watchers += [task.require_well for task in self.tasks]

    def hear(self, producer: str, event: str, words: list[str]) -> None:
        if event == "began":
            self.histories[words[0]], self.began[producer] = History(), time.monotonic()
        elif event == "acked":
            self.histories[words[0].removesuffix(":0")].acknowledged.append(sighting(words))
        elif event == "filled":
            self.filled[producer] = self.began[producer]
        else:
            self.released.append(words[0])

    def unwritten(self, since: float) -> str | None:
        for producer, began in self.filled.items():
            if began < since:
                return f"{producer} has filled no new topic"
        return None

    def read_up_to(self, partition: str) -> int | None:
        return None

    def read_back(self, topic: str) -> None:
        partition = f"{topic}:0"
        leader = self.cluster.leader_address(partition)
        # A new leader answers this only once it shows all that is committed.
        probe.end_offset(leader, partition, stable=False)
        self.histories[topic].log = sightings(
            topic.rpartition("-")[0], probe.first_batches(leader, partition)
        )

    def wrong(self, topics: list[str]) -> Iterator[str]:
        for topic in topics:
            self.cluster.wait(partial(self.read_back, topic))
            yield from (f"{topic}:0: {problem}" for problem in history.problems(self.histories.pop(topic)))
            self.checked += 1

    def catch_up(self) -> None:
        topics = [self.released.pop(0) for _ in range(len(self.released))]
        found = list(self.wrong(topics))
        require(not found, "\n".join(found))
        if topics:
            self.cluster.ask(partial(probe.delete_topics, names=topics))

    def finish(self) -> None:
        for task in self.tasks:
            task.leave()
            self.cluster.wait(task.unfinished)

    def problems(self) -> Iterator[str]:
        return self.wrong(self.released)

    def summary(self) -> str:
        return f"{self.checked:,} new topics had their first {RECORDS} records"
