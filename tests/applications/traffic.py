"""The clients that MirrorMaker's check moves between two clusters. Each partition's records are numbered from 0."""

import contextlib
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import confluent_kafka as kafka  # type: ignore[import-not-found]
from broker import start_brokers
from checks import require
from confluent_kafka import admin
from launcher import free_ports

from .cluster import CLIENT_SETTINGS

Partition = tuple[str, int]
GROUP = "billing"
PLAIN, TRANSACTIONAL = "orders", "payments"
PARTITIONS: list[Partition] = [(PLAIN, 0), (PLAIN, 1), (PLAIN, 2), (TRANSACTIONAL, 0)]
# The kind of source that describe_configs gives a setting of the topic's own.
OF_TOPIC = 1
PADDING = "." * 200


class Side:
    """A cluster of the given spool, or else of Apache Kafka."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path, spool: Path | None, nodes: int) -> None:
        self.name = "spool" if spool else "kafka"
        (folder / self.name).mkdir()
        self.brokers = start_brokers(stack, folder / self.name, spool, free_ports(2 * nodes))
        self.bootstrap = ",".join(f"127.0.0.1:{broker.port}" for broker in self.brokers)
        self.settings = CLIENT_SETTINGS | {"bootstrap.servers": self.bootstrap}
        self.admin = admin.AdminClient(self.settings)

    def create(self, name: str, partitions: int, settings: dict[str, str]) -> None:
        topic = admin.NewTopic(name, partitions, len(self.brokers), config=settings)
        self.admin.create_topics([topic])[name].result()

    def alter(self, name: str, key: str, value: str) -> None:
        change = admin.ConfigEntry(key, value, incremental_operation=admin.AlterConfigOpType.SET)
        resource = admin.ConfigResource("topic", name, incremental_configs=[change])
        self.admin.incremental_alter_configs([resource])[resource].result()

    def topics(self) -> dict[str, tuple[int, dict[str, str]]]:
        """The partitions and the own settings of each topic that is not the brokers' or MirrorMaker's."""
        found = {}
        for name, topic in self.admin.list_topics(timeout=10).topics.items():
            if not name.startswith("__") and not name.endswith((".internal", "heartbeats")):
                resource = admin.ConfigResource("topic", name)
                entries = self.admin.describe_configs([resource])[resource].result().values()
                own = {entry.name: entry.value for entry in entries if entry.source == OF_TOPIC}
                found[name] = (len(topic.partitions), own)
        return found

    def committed(self) -> dict[Partition, int]:
        request = [kafka.ConsumerGroupTopicPartitions(GROUP)]
        offsets = self.admin.list_consumer_group_offsets(request)[GROUP].result().topic_partitions
        return {(each.topic, each.partition): each.offset for each in offsets}


class Writer:
    """Writes at a steady rate. Every other transaction is aborted."""

    def __init__(self, side: Side, written: Counter[Partition], rate: int) -> None:
        self.written = written
        self.rate = rate
        self.last_turn = time.monotonic()
        self.transactions = 0
        self.plain = kafka.Producer(side.settings | {"enable.idempotence": True, "compression.type": "lz4"})
        self.transactional = kafka.Producer(side.settings | {"transactional.id": "till"})
        self.transactional.init_transactions()

    def send(self, producer: Any, partition: Partition, label: str | None = None) -> None:
        def delivered(error: object, _message: object) -> None:
            require(error is None, f"a record for {partition} was refused: {error}")

        if label is None:
            label = str(self.written[partition])
            self.written[partition] += 1
        topic, index = partition
        producer.produce(topic, PADDING, label, index, on_delivery=delivered, headers={"number": label})

    def turn(self) -> None:
        # A machine that cannot keep up gets less, and not a backlog.
        due = int(min(time.monotonic() - self.last_turn, 1) * self.rate / len(PARTITIONS)) + 1
        self.last_turn = time.monotonic()
        for partition in PARTITIONS[:-1] * due:
            self.send(self.plain, partition)
        self.plain.poll(0)
        self.transactions += 1
        commits = self.transactions % 2
        self.transactional.begin_transaction()
        for _ in range(due):
            self.send(self.transactional, PARTITIONS[-1], None if commits else "aborted")
        self.transactional.flush()
        (self.transactional.commit_transaction if commits else self.transactional.abort_transaction)()

    def close(self) -> None:
        require(self.plain.flush(120) == 0, "some records are not acknowledged")


class Progress:
    """What a reader has had. A record may come again, and none may be passed over."""

    def __init__(self) -> None:
        self.next: Counter[Partition] = Counter()
        self.repeats = 0

    def take(self, message: Any) -> int:
        partition, label = (message.topic(), message.partition()), message.key().decode()
        require(label != "aborted", f"an aborted record is at offset {message.offset()} of {partition}")
        is_whole = message.value() == PADDING.encode() and message.headers() == [("number", message.key())]
        require(is_whole, f"the record at offset {message.offset()} of {partition} has changed")
        number, due = int(label), self.next[partition]
        require(number <= due, f"records {due} to {number - 1} of {partition} are lost")
        self.next[partition] += number == due
        self.repeats += number < due
        return number


class Reader:
    """A member of the group, or else a reader of all from the beginning, which notes where each record is."""

    def __init__(self, side: Side, progress: Progress, is_member: bool) -> None:
        self.progress = progress
        self.numbers: defaultdict[Partition, dict[int, int]] = defaultdict(dict)
        own = {
            "group.id": GROUP if is_member else "auditor",
            "enable.auto.commit": is_member,
            "auto.commit.interval.ms": 500,
            # So a group without its offsets loses records, and fails the check.
            "auto.offset.reset": "latest" if progress.next else "earliest",
        }
        self.consumer = kafka.Consumer(side.settings | own)
        if is_member:
            self.consumer.subscribe([PLAIN, TRANSACTIONAL])
        else:
            self.consumer.assign([kafka.TopicPartition(*each, kafka.OFFSET_BEGINNING) for each in PARTITIONS])

    def turn(self) -> None:
        for message in self.consumer.consume(100_000, 0):
            require(not message.error(), f"a consumer fails: {message.error()}")
            self.numbers[message.topic(), message.partition()][message.offset()] = self.progress.take(message)

    def close(self) -> None:
        self.consumer.close()
