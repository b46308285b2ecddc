"""librdkafka, through confluent-kafka, behind the line protocol of ../tasks.py."""

import contextlib
import itertools
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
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
# What a consumer may meet until the broker has found the damage in a segment.
DAMAGE = {kafka.KafkaError._BAD_MSG, kafka.KafkaError.INVALID_MSG, kafka.KafkaError.KAFKA_STORAGE_ERROR}
DAMAGE_SECONDS, CREATE_SECONDS, TOPICS_FOR_A_PRODUCER = 0.5, 0.5, 10
MOST_INPUTS = 100
GATHER_SECONDS, CALL_SECONDS, DESERT_SECONDS = 0.25, 5, 4
# A transaction may also be fenced, time out, or run out of time for its retries.
ENDING = PASSING | {
    getattr(kafka.KafkaError, name)
    for name in (
        "_FENCED",
        "PRODUCER_FENCED",
        "INVALID_PRODUCER_EPOCH",
        "INVALID_TXN_STATE",
        "CONCURRENT_TRANSACTIONS",
        "_MSG_TIMED_OUT",
        # librdkafka gives up its requests to a broker that the metadata no longer lists.
        "_DESTROY_BROKER",
    )
}


def describe(message: Any) -> str:
    producer, number, _padding = (message.value() or b"tombstone -1 ").decode().split(" ")
    offset = -1 if message.offset() is None else message.offset()
    return f"{message.topic()}:{message.partition()} {offset} {message.key().decode()} {producer} {number}"


class Stranded(Exception):
    """The member must join anew: librdkafka has given up asking for its offsets, or would skip a bad batch."""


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
            getattr(self, command)()
        except Exception as error:  # noqa: BLE001 (whatever it is, the driver must hear of it)
            self.say("failed", repr(error))
        else:
            self.say("done")

    def check(self, message: Any) -> None:
        if not (error := message.error()):
            return
        if error.code() in DAMAGE:
            self.say("damaged", f"{message.topic()}:{message.partition()}")
            time.sleep(DAMAGE_SECONDS)
        elif error.code() not in PASSING:
            raise kafka.KafkaException(error)
        raise Stranded

    def delivered(self, sent: float, error: Any, message: Any) -> None:
        if error:
            self.say("failed", error)
        else:
            self.say("acked", describe(message), round((time.monotonic() - sent) * 1000))

    def producer(self, own: dict[str, object]) -> Any:
        common = {
            "enable.idempotence": True,
            "acks": "all",
            "delivery.timeout.ms": 0,
            "request.timeout.ms": self.options["timeout"],
            "linger.ms": 0,
            # As in Java. A batch must fit in a segment.
            "batch.size": 16384,
        }
        return kafka.Producer(self.settings | common | own)

    def send(self, producer: Any, topic: str, partition: int, key: str, value: str | None) -> None:
        producer.produce(topic, value, key, partition, on_delivery=partial(self.delivered, time.monotonic()))

    def produce(self) -> None:
        producer = self.producer({"compression.type": self.options["codec"]})
        partitions, keys, rate = (int(self.options[name]) for name in ("partitions", "keys", "rate"))
        unique = int(self.options.get("unique", 0))
        due = time.monotonic()
        for number in itertools.count():
            while len(producer) >= MOST_UNACKNOWLEDGED:
                producer.poll(0.05)
            due = max(due + 1 / rate, time.monotonic() - 0.1)
            if self.leave.wait(due - time.monotonic()):
                break
            # Now and then a record is large enough to take the broker's zero-copy paths.
            padding = random.randbytes(10_000 if number % 1009 == 1008 else number % 50).hex()
            key = (
                f"{self.name}-{number}"
                if unique and number % unique == 0
                else str(number // partitions % keys)
            )
            self.send(
                producer, self.options["topic"], number % partitions, key, f"{self.name} {number} {padding}"
            )
            producer.poll(0)
        producer.flush()

    def write(self) -> None:
        producer = self.producer({})
        for number, key in enumerate(self.options["keys"].split(",")):
            value = None if "tombstones" in self.options else f"{self.name} {number} "
            self.send(producer, self.options["topic"], 0, key, value)
        producer.flush()

    def create(self) -> None:
        """A new producer's first batch waits for its id, by when the topic is long open, so each makes several."""
        names = (f"{self.name}-{count}" for count in itertools.count())
        while not self.leave.is_set():
            producer = self.producer(
                {"batch.num.messages": 2, "topic.metadata.propagation.max.ms": 3_600_000}
            )
            topics: list[str] = []
            while len(topics) < TOPICS_FOR_A_PRODUCER and not self.leave.wait(CREATE_SECONDS):
                topics.append(topic := next(names))
                self.say("began", topic)
                for number in range(int(self.options["records"])):
                    self.send(producer, topic, 0, str(number), f"{self.name} {number} ")
                producer.flush()
                self.say("filled", topic)
            # As long as it lives, it asks for the metadata of its topics, which would make them again.
            del producer
            for topic in topics:
                self.say("released", topic)

    def consumer(self, own: dict[str, object]) -> Any:
        common = {
            "enable.auto.commit": False,
            "isolation.level": self.options.get("isolation", "read_committed"),
            "check.crcs": True,
            "fetch.wait.max.ms": 100,
            "fetch.error.backoff.ms": 100,
        }
        return kafka.Consumer(self.settings | common | own)

    def member(self) -> Any:
        own = {"auto.offset.reset": "earliest", "session.timeout.ms": 6000, "heartbeat.interval.ms": 300}
        return self.consumer(own | {"group.id": self.options["group"], "coordinator.query.interval.ms": 1000})

    def join(self) -> None:
        while not self.leave.is_set():
            consumer = self.member()
            with contextlib.suppress(Stranded):
                self.read_as_member(consumer)
            consumer.close()

    def read_as_member(self, consumer: Any) -> None:
        uncommitted: dict[tuple[str, int], int] = {}
        consumer.subscribe(self.options["topics"].split(","), on_revoke=lambda *_: uncommitted.clear())
        while not self.leave.is_set():
            # One at a time: a batch could hold records from before a rebalance that happened while it filled.
            deadline = time.monotonic() + 0.1
            while (left := deadline - time.monotonic()) > 0 and (message := consumer.poll(left)) is not None:
                self.check(message)
                self.say("record", describe(message))
                uncommitted[message.topic(), message.partition()] = message.offset() + 1
            if uncommitted:
                self.commit(consumer, uncommitted)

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
            self.say("start", f"{topic}:{partition.partition}", log_start(consumer, partition))
        consumer.close()


def log_start(consumer: kafka.Consumer, partition: kafka.TopicPartition) -> int:
    """librdkafka does not ask again by itself when the lead has just gone back to the first replica."""
    while True:
        try:
            return int(consumer.get_watermark_offsets(partition, 30)[0])
        except kafka.KafkaException as error:
            moved = (kafka.KafkaError.NOT_LEADER_FOR_PARTITION, kafka.KafkaError.OFFSET_NOT_AVAILABLE)
            if error.args[0].code() not in moved:
                raise
            consumer.list_topics(partition.topic, 30)
            time.sleep(0.05)


def insist(call: Callable[..., None], *arguments: object) -> None:
    while True:
        try:
            return call(*arguments, CALL_SECONDS)
        except kafka.KafkaException as error:
            if not error.args[0].retriable():
                raise
            time.sleep(0.05)


def send_offsets(producer: Any, offsets: list[Any], membership: object, timeout: float) -> None:
    """librdkafka may go on waiting for a coordinator whose handle it has dropped, and ignores the timeout."""
    outcome: Future[None] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(producer.send_offsets_to_transaction(offsets, membership, timeout))
        except kafka.KafkaException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt).start()
    if not wait([outcome], timeout + 1).done:
        raise kafka.KafkaException(kafka.KafkaError(kafka.KafkaError._WAIT_COORD))
    outcome.result()


def number_of(message: Any) -> int:
    return int(message.value().split()[1])


class Transformer(Task):
    def __init__(self, name: str, options: dict[str, str]) -> None:
        super().__init__(name, options)
        self.counts = itertools.count(1)
        self.batch: list[Any] = []
        self.membership = None
        self.undelivered: Any = None
        # librdkafka may free memory twice if a fenced producer is destroyed while replies still come in.
        self.latest_producers: deque[Any] = deque(maxlen=4)

    def new_producer(self, transactional_id: str, lifetime: int) -> Any:
        own = {
            "transactional.id": transactional_id,
            "on_delivery": lambda error, _message: setattr(self, "undelivered", error or self.undelivered),
            "transaction.timeout.ms": lifetime,
            "socket.timeout.ms": min(int(self.options["timeout"]), lifetime - 100),
            "request.timeout.ms": self.options["timeout"],
            "batch.size": 16384,
        }
        producer = kafka.Producer(self.settings | own)
        self.latest_producers.append(producer)
        insist(producer.init_transactions)
        return producer

    def successor(self) -> Any:
        return self.new_producer(self.name, int(self.options["lifetime"]))

    def copy(self, producer: Any, name: str, numbers: list[int]) -> None:
        partitions, keys = int(self.options["partitions"]), int(self.options["keys"])
        for number in numbers:
            offset, source = divmod(number, partitions)
            key, value = f"{self.options['group']}-{offset % keys}", f"{name} {number} {'x' * (number % 50)}"
            for step in (0, 1):
                producer.produce(self.options["output"], value, key, (offset + step) % partitions)
            producer.produce(self.options["latest"], value, key, source)

    def report(self, name: str, producer: Any, exception: Any) -> Any:
        """Returns the error that ended the transaction."""
        error = exception.args[0]
        if error.name() in ("_STATE", "_FATAL"):
            # These say only that it had failed before. The next call of the transactional API says why.
            try:
                producer.begin_transaction()
            except kafka.KafkaException as earlier:
                error = earlier.args[0]
        # This one says only that records have failed.
        cause = self.undelivered if error.name() == "_INCONSISTENT" else error
        if cause.code() not in ENDING:
            raise kafka.KafkaException(cause)
        self.say("error", name, cause.name())
        return error

    def transform(self) -> None:
        def assigned(consumer: Any, _partitions: object) -> None:
            # Not later: a member that has been evicted forgets who it was, and would commit unchecked.
            self.membership = consumer.consumer_group_metadata()

        producer = self.successor()
        while not self.leave.is_set():
            consumer, heir = self.member(), None
            consumer.subscribe(
                [self.options["topic"]], on_assign=assigned, on_revoke=lambda *_: self.batch.clear()
            )
            while heir is None and not self.leave.is_set():
                try:
                    self.gather(consumer)
                except Stranded:
                    heir = producer
                else:
                    heir = self.transact(consumer, producer) if self.batch else None
            # Only the group's offsets tell a successor where to go on.
            consumer.close()
            producer = heir

    def gather(self, consumer: Any) -> None:
        self.batch.clear()
        deadline = time.monotonic() + GATHER_SECONDS
        while len(self.batch) < MOST_INPUTS and (left := deadline - time.monotonic()) > 0:
            if (message := consumer.poll(left)) is not None:
                self.check(message)
                self.batch.append(message)

    def transact(self, consumer: Any, producer: Any) -> Any:
        """Returns the producer's successor, if it needs one."""
        count, topic, heir = next(self.counts), self.options["topic"], None
        plan = "zombie" if count % 30 == 10 else "abort" if count % 6 == 3 else "commit"
        name, numbers = f"{self.name}/{count}/{plan}", [number_of(message) for message in self.batch]
        ends = {message.partition(): message.offset() + 1 for message in self.batch}
        offsets = [kafka.TopicPartition(topic, partition, end, name) for partition, end in ends.items()]
        self.say("open", name, *numbers)
        try:
            producer.begin_transaction()
            self.copy(producer, name, numbers)
            insist(send_offsets, producer, offsets, self.membership)
            if plan != "commit":
                producer.flush(CALL_SECONDS)
            if plan == "zombie":
                heir = self.successor()
                self.copy(producer, name, numbers[: count // 30 % 2])
            if plan != "abort":
                self.say("committing", name)
                insist(producer.commit_transaction)
                self.say("committed", name)
                return heir
        except kafka.KafkaException as exception:
            error = self.report(name, producer, exception)
            # After this error, the same producer's next `send_offsets` would hang.
            is_spent = error.name() == "_DESTROY_BROKER" or not error.txn_requires_abort()
            if heir is not None or is_spent:
                return self.successor() if heir is None else heir
        try:
            insist(producer.abort_transaction)
        except kafka.KafkaException as exception:
            self.report(name, producer, exception)
            return self.successor()
        self.say("aborted", name)
        starts = {message.partition(): message.offset() for message in reversed(self.batch)}
        for partition, start in starts.items():
            consumer.seek(kafka.TopicPartition(topic, partition, start))
        return None

    def abandon(self) -> None:
        while not self.leave.is_set():
            count = next(self.counts)
            name = f"{self.name}/{count}/abandon"
            producer = self.new_producer(f"{self.name}-{count}", 1000)
            self.say("open", name, count)
            try:
                producer.begin_transaction()
                self.copy(producer, name, [count])
                producer.flush(CALL_SECONDS)
            except kafka.KafkaException as exception:
                self.report(name, producer, exception)
            self.leave.wait(DESERT_SECONDS)

    def abort(self) -> None:
        while True:
            producer, self.undelivered = self.successor(), None
            try:
                producer.begin_transaction()
                producer.produce(self.options["topic"], f"{self.name} 0 ", self.options["key"], 0)
                if not producer.flush(CALL_SECONDS) and not self.undelivered:
                    break
            except kafka.KafkaException as exception:
                self.report(self.name, producer, exception)
        self.say("open")
        self.leave.wait()
        # A successor aborts it whatever has become of its producer, and starts once the marker is written.
        self.successor()


def main() -> None:
    print(kafka.libversion()[0], flush=True)
    tasks: dict[str, Task] = {}
    for line in sys.stdin:
        command, name, *words = line.split()
        if command == "leave":
            tasks.pop(name).leave.set()
        else:
            kind = Transformer if command in ("transform", "abandon", "abort") else Task
            tasks[name] = kind(name, dict(word.split("=", 1) for word in words))
            threading.Thread(target=tasks[name].run, args=[command]).start()
    # Tasks that still retry would hold up an orderly exit.
    os._exit(0)


main()
