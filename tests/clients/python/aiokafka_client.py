"""aiokafka, with an event loop for each producer or member."""

import asyncio

import aiokafka
import lines


async def produce(task):
    producer = aiokafka.AIOKafkaProducer(
        bootstrap_servers=task.bootstrap, client_id=task.name, enable_idempotence=True
    )
    async with producer:
        for batch in task.batches():
            results = [await producer.send(task.options["topic"], value, key) for key, value in batch]
            await asyncio.gather(*results)


class Listener(aiokafka.ConsumerRebalanceListener):
    def __init__(self, task):
        self.task = task

    def on_partitions_assigned(self, assigned):
        self.task.say_partitions("assigned", assigned)

    def on_partitions_revoked(self, revoked):
        self.task.say_partitions("revoked", revoked)


async def consume(task):
    consumer = aiokafka.AIOKafkaConsumer(
        bootstrap_servers=task.bootstrap,
        client_id=task.name,
        group_id=task.options["group"],
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        heartbeat_interval_ms=int(task.options["heartbeat"]),
        session_timeout_ms=int(task.options["session"]),
    )
    consumer.subscribe([task.options["topic"]], listener=Listener(task))
    async with consumer:
        while not task.leave.is_set():
            with task.surviving(aiokafka.errors.KafkaError):
                for partition, records in (await consumer.getmany(timeout_ms=100)).items():
                    for record in records:
                        task.say_record(*partition, record.offset, record.key, record.value)
                    offset = records[-1].offset + 1
                    await consumer.commit({partition: offset})
                    task.say_committed(*partition, offset)
        task.say("closing")


lines.serve(
    aiokafka.__version__, lambda task: asyncio.run(produce(task)), lambda task: asyncio.run(consume(task))
)
