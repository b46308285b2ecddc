"""Three nodes on loopback, and the driver's own way to write to them, read from them and ask them."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import confluent_kafka as kafka  # type: ignore[import-not-found]
from broker import Broker, start_brokers
from checks import require, wait
from confluent_kafka import admin
from launcher import Failure
from wire import Refusal, array, call, string, varint

LIST_OFFSETS, LIST_TRANSACTIONS = 2, 66
PARTITIONS = range(3)
INPUT, OUTPUT = "input", "output"
UNANSWERED = (OSError, Refusal, kafka.KafkaException)
# The driver's clients expect brokers to die, and should notice soon when one is back.
CLIENT_SETTINGS = {"log_level": 0, "reconnect.backoff.max.ms": 500, "error_cb": lambda _error: None}


class Record(NamedTuple):
    partition: int
    offset: int
    value: str


@dataclass(frozen=True)
class Unstable:
    """For each partition of the output, the offsets from its last stable offset to its high watermark."""

    offsets: Sequence[range]

    def __bool__(self) -> bool:
        return any(self.offsets)

    def count(self, records: Sequence[Record]) -> int:
        return sum(record.offset in self.offsets[record.partition] for record in records)


class Cluster:
    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, spool: Path | None, ports: list[int]
    ) -> None:
        """Runs the given spool, or else Apache Kafka. `ports` has three for clients, then three for controllers."""
        self.brokers = start_brokers(stack, folder, spool, ports)
        self.bootstrap = ",".join(f"127.0.0.1:{broker.port}" for broker in self.brokers)
        self.settings = CLIENT_SETTINGS | {"bootstrap.servers": self.bootstrap}
        self.admin = admin.AdminClient(self.settings)
        self.producer = kafka.Producer(self.settings | {"enable.idempotence": True, "message.timeout.ms": 0})
        wait(self.why_degraded)
        topics = [admin.NewTopic(name, len(PARTITIONS), len(self.brokers)) for name in (INPUT, OUTPUT)]
        for created in self.admin.create_topics(topics).values():
            created.result()

    def send(self, number: int, line: str) -> None:
        def delivered(error: object, _message: object) -> None:
            require(error is None, f"line {number} of the input was refused: {error}")

        self.producer.produce(INPUT, line, partition=number % len(PARTITIONS), on_delivery=delivered)
        self.producer.poll(0)

    def why_degraded(self) -> str | None:
        try:
            view = self.admin.list_topics(timeout=5)
        except kafka.KafkaException as error:
            return f"there is no metadata: {error}"
        if len(view.brokers) < len(self.brokers):
            return f"the brokers are only {sorted(view.brokers)}"
        for name, topic in view.topics.items():
            for number, partition in topic.partitions.items():
                if len(partition.isrs) < len(partition.replicas):
                    return f"the ISR of {name}:{number} is {partition.isrs}"
        return None

    def coordinator(self) -> Broker | None:
        """The broker that coordinates some open transaction."""
        state = b"Ongoing"
        body = varint(2) + varint(len(state) + 1) + state + varint(1) + b"\0"
        for broker in self.brokers:
            reply = call(broker.port, LIST_TRANSACTIONS, 0, body, flexible=True)
            _throttle, _error, _unknown_states = reply.integer(4), reply.integer(2), reply.array(reply.string)
            if reply.items():
                return broker
        return None

    def end_offset(self, partition: int, committed: bool) -> int:
        topic = string(OUTPUT) + array(struct.pack(">iq", partition, -1))
        for broker in self.brokers:
            reply = call(broker.port, LIST_OFFSETS, 2, struct.pack(">ib", -1, committed) + array(topic))
            _throttle, _topics, _name, _partitions = (
                reply.integer(4),
                reply.items(),
                reply.string(),
                reply.items(),
            )
            _number, error, _timestamp, offset = map(reply.integer, (4, 2, 8, 8))
            if not error:
                return offset
        raise Refusal(f"no broker tells the end of {OUTPUT}:{partition}")

    def unstable(self) -> Unstable:
        # In this order, a write between the two requests cannot be mistaken for an open transaction.
        watermarks = [self.end_offset(partition, committed=False) for partition in PARTITIONS]
        return Unstable(
            [range(self.end_offset(each, committed=True), watermarks[each]) for each in PARTITIONS]
        )

    @contextlib.contextmanager
    def reader(self, isolation: str) -> Iterator["Reader"]:
        own = {"group.id": "driver", "enable.auto.commit": False, "auto.offset.reset": "error"}
        consumer = kafka.Consumer(
            self.settings | own | {"isolation.level": isolation, "enable.partition.eof": True}
        )
        with contextlib.closing(consumer):
            consumer.assign([kafka.TopicPartition(OUTPUT, partition, 0) for partition in PARTITIONS])
            yield Reader(consumer)

    def read(self, isolation: str) -> list[Record]:
        """All of the output, with a new consumer."""
        records: list[Record] = []
        with self.reader(isolation) as reader:

            def unread() -> str | None:
                records.extend(reader.poll())
                return None if reader.ended == set(PARTITIONS) else f"a {isolation} reader is not at the end"

            wait(unread)
        return records


class Reader:
    def __init__(self, consumer: kafka.Consumer) -> None:
        self.consumer = consumer
        self.ended: set[int] = set()

    def poll(self) -> Iterator[Record]:
        while (message := self.consumer.poll(0)) is not None:
            if not message.error():
                yield Record(message.partition(), message.offset(), message.value().decode())
            elif message.error().code() == kafka.KafkaError._PARTITION_EOF:
                self.ended.add(message.partition())
            else:
                raise Failure(f"cannot read the output: {message.error()}")
