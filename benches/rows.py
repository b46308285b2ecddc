"""The rows of `versus_kafka.py`: who takes which load."""

from dataclasses import dataclass

from brokers import LATENCY_SETTINGS, Contender
from common import LARGE, RETAINED, SMALL

# The latency settings cost it nothing in the other rows, so one warm process serves them all.
KAFKA = Contender("Kafka", "kafka", LATENCY_SETTINGS)
# Each of its I/O threads waits for one sync at a time.
SYNCING_KAFKA = Contender("Kafka", "kafka", ("num.io.threads=16",))
NEW_KAFKA = Contender("Kafka", "kafka")
SPOOL = Contender("spool")
QUICK_SPOOL = Contender("spool", settings=LATENCY_SETTINGS)
SLEEPING_SPOOL = Contender("spool", settings=("spool.spin.us=0",))
TWO_SHARDS = Contender("two shards", cores=2)
URING = Contender("uring", settings=("spool.io=uring",))
THREADS = Contender("threads", settings=("spool.io=threads",))
FLOOR = Contender("floor", "floor")


@dataclass(frozen=True)
class Row:
    title: str
    # The flags of `spool bench`.
    load: str
    # The baseline, then the subject, and perhaps the floor. With only one, `vary` gives the baseline.
    sides: tuple[Contender, ...] = (KAFKA, SPOOL)
    vary: str = ""
    # Of --kafka-warmup, for this load.
    warmup_share: float = 0.25
    # The unmeasured start of each run.
    lead_seconds: float = 1
    # For a sweep, its bound on p99.
    bound: str = ""


# Until retention frees pages as fast as they are written, each is new, and a virtual machine gets it from its host.
UNTIL_FILES_GO = 4
FETCH = f"consume {LARGE} --backlog 256MiB --fetch-size 960KiB"
CROWD = "produce --partitions 10000 --producer-partitions 2 --max-disk 8GiB --timeout 10m"

ROWS = {
    "small": Row(
        "Produce, one 1 KiB record a request, 8 connections with 5 in flight",
        f"{SMALL} --connections 8",
        (KAFKA, SPOOL, FLOOR),
        lead_seconds=UNTIL_FILES_GO,
    ),
    "keyed": Row(
        "Keyed: ten 100-byte records for each of 64 partitions in a request, 4 connections",
        f"produce --record-size 100 --keys 1000 --batch-records 10 --request-batches 64 --partitions 64 {RETAINED}",
        (KAFKA, SPOOL, FLOOR),
    ),
    "large": Row(
        "Produce, 1 MB batches, 4 connections with 2 in flight",
        f"produce {LARGE} --connections 4 --in-flight 2 {RETAINED}",
        (KAFKA, SPOOL, FLOOR),
        lead_seconds=UNTIL_FILES_GO,
    ),
    "fetch": Row("Fetch of a cached backlog, 1 MB at a time", FETCH, (KAFKA, SPOOL, FLOOR)),
    "durable": Row(
        "flush.messages=1: one 1 KiB record a request over 64 partitions, 16 connections",
        f"{SMALL} --connections 16 --partitions 64 --topic-config flush.messages=1",
        (SYNCING_KAFKA, SPOOL, FLOOR),
        warmup_share=0.5,
    ),
    "latency": Row(
        "Producer to consumer at 5,000 records/s of 1 KiB",
        f"end-to-end --record-size 1KiB --connections 1 --rate 5000 {RETAINED}",
        (KAFKA, QUICK_SPOOL, Contender("floor", "floor", ("10000",))),
        # At this rate the JIT gets few calls to go by.
        warmup_share=1,
    ),
    "events": Row(
        "The load `events`: the highest rate with a p99 of 20 ms",
        "events",
        (KAFKA, Contender("spool (not syncing)", sync="background"), Contender("spool", sync="acks-all")),
        warmup_share=1,
        bound="20ms",
    ),
    "backlog": Row(
        "One group of `events` drains a cold backlog of 128 MiB, while the others read on",
        "backlog events --rate 30000 --paused-groups 1 --backlog 128MiB --cold",
    ),
    "commits": Row(
        "Offset commits, 8 connections, each for its own group with one in flight",
        "commits --connections 8",
        # Its coordinator shares little code with the other loads, and is slow to compile.
        warmup_share=1.5,
    ),
    "transactions": Row(
        "Transactions of one 1 KiB record, 16 producers over 4 partitions",
        f"transactions --connections 16 --partitions 4 {RETAINED}",
        warmup_share=1.5,
    ),
    "crowd": Row(
        "10,000 partitions and 5,000 connections, all busy with 1 KiB requests",
        f"{CROWD} --connections 5000",
        (NEW_KAFKA, SPOOL),
        lead_seconds=5,
    ),
    "crowd-idle": Row(
        "8 busy connections with 10,000 partitions, alone and among 5,000",
        f"{CROWD} --connections 8",
        (SPOOL,),
        "idle-connections=0,4992",
    ),
    "crowd-busy": Row(
        "8 busy connections against 5,000", CROWD, (SPOOL,), "connections=8,5000", lead_seconds=5
    ),
    "shards-spread": Row(
        "Two shards against one: 1 KiB requests from 32 connections, each over 8 partitions",
        f"{SMALL} --connections 32 --partitions 8",
        (SPOOL, TWO_SHARDS),
    ),
    # Flat out, the second shard takes CPU from the load, and the first then polls or gets smaller batches.
    "shards-paced": Row(
        "Two shards against one at 50,000 requests/s, without polling",
        f"{SMALL} --connections 32 --partitions 8 --rate 50000 --spin 0",
        (SLEEPING_SPOOL, Contender("two shards", settings=("spool.spin.us=0",), cores=2)),
    ),
    "shards-one": Row(
        "Two shards against one, from 8 connections to 1 partition, to whose shard they move",
        f"{SMALL} --connections 8",
        (SPOOL, TWO_SHARDS),
    ),
    "sendfile": Row(
        "Fetch of a cached backlog, sendfile against copy",
        FETCH,
        tuple(Contender(path, settings=(f"spool.fetch.path={path}",)) for path in ("copy", "sendfile")),
    ),
    "threads": Row(
        "Threads against io_uring: one 1 KiB record a request, 8 connections with 5 in flight",
        f"{SMALL} --connections 8",
        (URING, THREADS),
        lead_seconds=UNTIL_FILES_GO,
    ),
    "threads-spread": Row(
        "Threads against io_uring: the same over 64 partitions, from 16 connections",
        f"{SMALL} --connections 16 --partitions 64",
        (URING, THREADS),
    ),
}
