"""kafka-python."""

import kafka
import lines


def produce(task):
    producer = kafka.KafkaProducer(bootstrap_servers=task.bootstrap, client_id=task.name)
    for batch in task.batches():
        for result in [producer.send(task.options["topic"], value, key) for key, value in batch]:
            result.get()
    producer.close()


class Listener(kafka.ConsumerRebalanceListener):
    def __init__(self, task):
        self.task = task

    def on_partitions_assigned(self, assigned):
        self.task.say_partitions("assigned", assigned)

    def on_partitions_revoked(self, revoked):
        self.task.say_partitions("revoked", revoked)


def consume(task):
    consumer = kafka.KafkaConsumer(
        bootstrap_servers=task.bootstrap,
        client_id=task.name,
        group_id=task.options["group"],
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        heartbeat_interval_ms=int(task.options["heartbeat"]),
        session_timeout_ms=int(task.options["session"]),
    )
    consumer.subscribe([task.options["topic"]], listener=Listener(task))
    # A leader without metadata assigns nothing and joins again, and can then miss the result between polls.
    consumer.partitions_for_topic(task.options["topic"])
    while not task.leave.is_set():
        with task.surviving(kafka.errors.KafkaError):
            for partition, records in consumer.poll(timeout_ms=100).items():
                for record in records:
                    task.say_record(*partition, record.offset, record.key, record.value)
                offset = records[-1].offset + 1
                consumer.commit({partition: kafka.OffsetAndMetadata(offset, "", records[-1].leader_epoch)})
                task.say_committed(*partition, offset)
    task.say("closing")
    consumer.close()


lines.serve(kafka.__version__, produce, consume)
