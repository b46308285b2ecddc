"""Makes an attempt through librdkafka with each file of properties, as scripts/security/support.sh describes."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition


def value(number):
    return b"%01000d" % number


class Attempt:
    def __init__(self, file):
        given = dict(line.split("=", 1) for line in Path(file).read_text().splitlines())
        self.topic, self.count = given.pop("test.topic"), int(given.pop("test.records"))
        self.gate, self.group = given.pop("test.gate", None), given.pop("group.id")
        self.transactional_id = given.pop("transactional.id", None)
        self.seconds = int(given.pop("test.seconds", 0))
        self.throttle, self.start = 0, 0
        self.settings = given | {
            "enable.metrics.push": False,
            "reconnect.backoff.max.ms": 500,
            "error_cb": self.on_error,
            "throttle_cb": self.on_throttle,
        }

    def on_error(self, error):
        # librdkafka itself would try again for ever. It reports an alert of TLS 1.3 as a mere disconnection.
        if error.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL) or " alert " in error.str():
            raise KafkaException(error)

    def on_throttle(self, event):
        self.throttle = max(self.throttle, round(event.throttle_time * 1000))

    def begin(self):
        self.throttle, self.start = 0, time.monotonic()

    def measured(self):
        return f"{round((time.monotonic() - self.start) * 1000)} {self.throttle}"

    def send(self, producer, numbers):
        errors = []
        for number in numbers:
            producer.produce(self.topic, value(number), on_delivery=lambda error, _: errors.append(error))
            time.sleep(self.seconds / self.count)
        while len(producer):
            producer.poll(0.05)
        for error in filter(None, errors):
            raise KafkaException(error)

    def pause(self):
        if self.gate:
            Path(self.gate).touch()
            while Path(self.gate).exists():
                time.sleep(0.02)

    def produce(self):
        own = {"transactional.id": self.transactional_id} if self.transactional_id else {}
        small_requests = {} if self.seconds else {"batch.size": 16384, "max.in.flight": 5}
        producer = Producer(self.settings | own | small_requests)
        if own:
            producer.init_transactions()
            producer.begin_transaction()
        self.begin()
        self.send(producer, range(self.count // 2))
        self.pause()
        self.send(producer, range(self.count // 2, self.count))
        if own:
            consumer = self.consumer()
            producer.send_offsets_to_transaction(
                [TopicPartition(self.topic, 0, 0)], consumer.consumer_group_metadata()
            )
            consumer.close()
            producer.commit_transaction()
        return self.measured()

    def consumer(self):
        own = {
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "max.partition.fetch.bytes": 50000,
        }
        return Consumer(self.settings | own | {"group.id": self.group})

    def consume(self):
        consumer = self.consumer()
        try:
            consumer.subscribe([self.topic])
            self.begin()
            for number in range(self.count):
                record = consumer.poll()
                if record.error():
                    raise KafkaException(record.error())
                assert record.value() == value(number), f"the wrong record is at offset {record.offset()}"
            consumer.commit(asynchronous=False)
            return self.measured()
        finally:
            consumer.close()


def outcome(file):
    attempt = Attempt(file)
    try:
        return f"ok {attempt.produce()} {attempt.consume()}"
    except KafkaException as error:
        return str(error).replace("\n", " ")


with ThreadPoolExecutor(6) as threads:
    print(*threads.map(outcome, sys.argv[1:]), sep="\n", flush=True)
# The refused producers go on with their handshakes, and would crash once OpenSSL's exit handler has freed its locks.
os._exit(0)
