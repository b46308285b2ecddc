"""librdkafka, through confluent-kafka."""

import sys

import lines
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition, libversion

OVERTAKEN_BY_REBALANCE = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError._ASSIGNMENT_LOST,
)
COORDINATOR_LOST = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError._WAIT_COORD,
)


def common_settings(task):
    return {
        "bootstrap.servers": ",".join(task.bootstrap),
        "client.id": task.name,
        "enable.metrics.push": False,
    }


def produce(task):
    producer = Producer(common_settings(task) | {"enable.idempotence": True})
    # With a broker known, the producer asks for its id at once, and not when a timer next fires.
    producer.list_topics(task.options["topic"])
    errors = []
    for batch in task.batches():
        for key, value in batch:
            producer.produce(
                task.options["topic"], value, key, on_delivery=lambda error, _: errors.append(error)
            )
        producer.flush()
        for error in filter(None, errors):
            raise KafkaException(error)


def consumer_settings(task):
    options = task.options
    settings = common_settings(task) | {
        "group.id": options["group"],
        "group.instance.id": options.get("instance"),
        "enable.auto.commit": False,
        "auto.offset.reset": "earliest",
        "isolation.level": options.get("isolation"),
        "check.crcs": True,
        # A look-up of offsets queues behind the fetch, and should be over before the next rebalance.
        "fetch.wait.max.ms": 50,
        "reconnect.backoff.max.ms": 1000,
        "topic.metadata.refresh.interval.ms": 1000 if "pattern" in options else None,
    }
    if options.get("protocol") == "consumer":
        settings |= {"group.protocol": "consumer", "group.remote.assignor": options.get("assignor")}
    else:
        settings |= {
            "heartbeat.interval.ms": options["heartbeat"],
            "session.timeout.ms": options["session"],
            "partition.assignment.strategy": options.get("assignor"),
        }
    return {key: value for key, value in settings.items() if value is not None}


def consume(task):
    consumer = Consumer(consumer_settings(task))
    uncommitted = {}
    passing_errors = OVERTAKEN_BY_REBALANCE + (COORDINATOR_LOST if "failover" in task.options else ())

    def commit():
        if not uncommitted:
            return
        offsets = [TopicPartition(*partition, offset) for partition, offset in uncommitted.items()]
        try:
            results = consumer.commit(offsets=offsets, asynchronous=False)
        except KafkaException as error:
            if error.args[0].code() not in passing_errors:
                raise
            print(f"{task.name}: a commit has to be repeated: {error}", file=sys.stderr)
            return
        for result in results:
            if result.error:
                raise KafkaException(result.error)
            task.say_committed(result.topic, result.partition, result.offset)
        uncommitted.clear()

    def on_assign(_, partitions):
        task.say_partitions("assigned", partitions)

    def on_lost(_, partitions):
        for each in partitions:
            uncommitted.pop((each.topic, each.partition), None)
        task.say_partitions("revoked", partitions)

    def on_revoke(_, partitions):
        commit()
        on_lost(consumer, partitions)

    subscription = task.options.get("topic") or "^" + task.options["pattern"]
    consumer.subscribe([subscription], on_assign=on_assign, on_revoke=on_revoke, on_lost=on_lost)
    while not task.leave.is_set():
        record = consumer.poll(0.02 if uncommitted else 0.1)
        if record is None:
            commit()
        elif record.error():
            raise KafkaException(record.error())
        else:
            task.say_record(record.topic(), record.partition(), record.offset(), record.key(), record.value())
            uncommitted[record.topic(), record.partition()] = record.offset() + 1
    task.say("closing")
    consumer.close()


def copy_batch(task, consumer, producer, label):
    if not consumer.assignment():
        consumer.subscribe([task.options["topic"]])
    producer.begin_transaction()
    for _ in range(int(task.options["batch"])):
        record = consumer.poll()
        if record.error():
            raise KafkaException(record.error())
        producer.produce(task.options["into"], record.value() + f"@{label}".encode(), record.key())
    producer.flush()
    positions = consumer.position(consumer.assignment())
    producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())


def copy(task):
    settings = {
        "transactional.id": task.options["id"],
        "transaction.timeout.ms": task.options["timeout"],
        "reconnect.backoff.max.ms": 1000,
    }
    producer = Producer(common_settings(task) | settings)
    producer.list_topics(task.options["into"])
    producer.init_transactions()
    consumer = Consumer(consumer_settings(task))
    task.say("ready")
    try:
        for step in iter(task.steps.get, "stop"):
            if step == "commit":
                producer.commit_transaction()
                task.say("did-commit")
            elif step == "abort":
                producer.abort_transaction()
                for partition in consumer.committed(consumer.assignment()):
                    consumer.seek(partition)
                task.say("did-abort")
            else:
                copy_batch(task, consumer, producer, step)
                task.say("open")
    except KafkaException as error:
        if error.args[0].code() != KafkaError._FENCED:
            raise
        task.say("fenced")
    consumer.close()


lines.serve(libversion()[0], produce, consume, copy)
