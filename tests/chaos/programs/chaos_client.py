"""librdkafka, through confluent-kafka, behind the line protocol of ../tasks.py."""

import itertools
import os
import random
import sys
import threading
import time
from functools import partial
from typing import Any

import confluent_kafka as kafka  # type: ignore[import-not-found]

OUTPUT = threading.Lock()
MOST_UNACKNOWLEDGED = 2000
# A commit that fails in any other way fails the run.
PASSING = {
    getattr(kafka.KafkaError, name)
    for name in (
        "REBALANCE_IN_PROGRESS",
        "ILLEGAL_GENERATION",
        "UNKNOWN_MEMBER_ID",
        "NOT_COORDINATOR",
        "COORDINATOR_NOT_AVAILABLE",
        "COORDINATOR_LOAD_IN_PROGRESS",
        "REQUEST_TIMED_OUT",
        "_ASSIGNMENT_LOST",
        "_WAIT_COORD",
        "_TIMED_OUT",
        "_TIMED_OUT_QUEUE",
        "_TRANSPORT",
    )
}


def describe(message: Any) -> str:
    producer, number, _padding = message.value().decode().split(" ")
    offset = -1 if message.offset() is None else message.offset()
    return f"{message.topic()}:{message.partition()} {offset} {message.key().decode()} {producer} {number}"


class Task:
    def __init__(self, name: str, options: dict[str, str]) -> None:
        self.name = name
        self.options = options
        self.leave = threading.Event()
        self.settings = {
            "bootstrap.servers": sys.argv[1],
            "client.id": name,
            "enable.metrics.push": False,
            "socket.timeout.ms": options["timeout"],
            "socket.connection.setup.timeout.ms": max(1000, int(options["timeout"])),
            "topic.metadata.refresh.interval.ms": 1000,
            "reconnect.backoff.ms": 50,
            "reconnect.backoff.max.ms": 200,
            "retry.backoff.ms": 50,
            "retry.backoff.max.ms": 200,
        }

    def say(self, *words: object) -> None:
        with OUTPUT:
            print(" ".join(map(str, (self.name, *words))), flush=True)

    def run(self, command: str) -> None:
        try:
            {"produce": self.produce, "join": self.join, "read": self.read}[command]()
        except Exception as error:  # noqa: BLE001 (whatever it is, the driver must hear of it)
            self.say("failed", repr(error))
        else:
            self.say("done")

    def delivered(self, sent: float, error: Any, message: Any) -> None:
        if error:
            self.say("failed", error)
        else:
            self.say("acked", describe(message), round((time.monotonic() - sent) * 1000))

    def produce(self) -> None:
        own = {
            "enable.idempotence": True,
            "acks": "all",
            "delivery.timeout.ms": 0,
            "request.timeout.ms": self.options["timeout"],
            "compression.type": self.options["codec"],
            "linger.ms": 0,
            # As in Java. A batch must fit in a segment.
            "batch.size": 16384,
        }
        producer = kafka.Producer(self.settings | own)
        partitions, keys, rate = (int(self.options[name]) for name in ("partitions", "keys", "rate"))
        due = time.monotonic()
        for number in itertools.count():
            while len(producer) >= MOST_UNACKNOWLEDGED:
                producer.poll(0.05)
            due = max(due + 1 / rate, time.monotonic() - 0.1)
            if self.leave.wait(due - time.monotonic()):
                break
            # Now and then a record is large enough to take the broker's zero-copy paths.
            padding = random.randbytes(10_000 if number % 1009 == 1008 else number % 50).hex()
            producer.produce(
                self.options["topic"],
                f"{self.name} {number} {padding}",
                str(number // partitions % keys),
                number % partitions,
                on_delivery=partial(self.delivered, time.monotonic()),
            )
            producer.poll(0)
        producer.flush()

    def consumer(self, own: dict[str, object]) -> Any:
        common = {
            "enable.auto.commit": False,
            "check.crcs": True,
            "fetch.wait.max.ms": 100,
            "fetch.error.backoff.ms": 100,
        }
        return kafka.Consumer(self.settings | common | own)

    def join(self) -> None:
        own = {"auto.offset.reset": "earliest", "session.timeout.ms": 6000, "heartbeat.interval.ms": 300}
        consumer = self.consumer(
            own | {"group.id": self.options["group"], "coordinator.query.interval.ms": 1000}
        )
        uncommitted: dict[tuple[str, int], int] = {}
        consumer.subscribe(self.options["topics"].split(","), on_revoke=lambda *_: uncommitted.clear())
        while not self.leave.is_set():
            # One at a time: a batch could hold records from before a rebalance that happened while it filled.
            deadline = time.monotonic() + 0.1
            while (left := deadline - time.monotonic()) > 0 and (message := consumer.poll(left)) is not None:
                if message.error():
                    raise kafka.KafkaException(message.error())
                self.say("record", describe(message))
                uncommitted[message.topic(), message.partition()] = message.offset() + 1
            if uncommitted:
                self.commit(consumer, uncommitted)
        consumer.close()

    def commit(self, consumer: Any, uncommitted: dict[tuple[str, int], int]) -> None:
        offsets = [kafka.TopicPartition(*partition, offset) for partition, offset in uncommitted.items()]
        try:
            for result in consumer.commit(offsets=offsets, asynchronous=False):
                if result.error:
                    raise kafka.KafkaException(result.error)
                self.say("committed", f"{result.topic}:{result.partition}", result.offset)
            uncommitted.clear()
        except kafka.KafkaException as error:
            if error.args[0].code() not in PASSING:
                raise

    def read(self) -> None:
        topic, unread = self.options["topic"], set(range(int(self.options["partitions"])))
        consumer = self.consumer(
            {"group.id": self.name, "enable.partition.eof": True, "auto.offset.reset": "earliest"}
        )
        consumer.assign([kafka.TopicPartition(topic, number, kafka.OFFSET_BEGINNING) for number in unread])
        while unread:
            for message in consumer.consume(1000, 0.1):
                if not message.error():
                    self.say("record", describe(message))
                elif message.error().code() == kafka.KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
                else:
                    raise kafka.KafkaException(message.error())
        # Afterwards, since retention may have moved it meanwhile.
        for partition in consumer.assignment():
            self.say(
                "start", f"{topic}:{partition.partition}", consumer.get_watermark_offsets(partition, 30)[0]
            )
        consumer.close()


def main() -> None:
    print(kafka.libversion()[0], flush=True)
    tasks: dict[str, Task] = {}
    for line in sys.stdin:
        command, name, *words = line.split()
        if command == "leave":
            tasks.pop(name).leave.set()
        else:
            tasks[name] = Task(name, dict(word.split("=", 1) for word in words))
            threading.Thread(target=tasks[name].run, args=[command]).start()
    # Tasks that still retry would hold up an orderly exit.
    os._exit(0)


main()
