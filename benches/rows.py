"""The table of `versus_kafka.py`: who takes which load, what is measured, and the target."""

from dataclasses import dataclass, replace

import kafka_tools
import trials
from brokers import LATENCY_SETTINGS, Contender
from comparison import LARGE, SMALL, Figure
from trials import Trial, bench, crowd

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
    trial: Trial
    figures: tuple[Figure, ...]
    baseline: Contender = KAFKA
    subject: Contender = SPOOL
    floor: Contender | None = None
    # Where the baseline takes another load.
    baseline_trial: Trial | None = None
    # Of --kafka-warmup, for this load. Zero for a trial of fixed length, which then runs once unmeasured.
    warmup_share: float = 0.25
    # The unmeasured start of each run.
    lead_seconds: float = 1
    # Each run has a new process, and there is no warm-up.
    is_cold: bool = False


def requests(at_least: float | None = None) -> Figure:
    return Figure("requests/s", lambda run: run["produced"]["requests_per_second"], at_least)


def rate(unit: str, at_least: float | None = None) -> Figure:
    return Figure(unit, lambda run: run["rate"], at_least)


def latency(percentile: str, at_most: float | None = None) -> Figure:
    key = f"{percentile}_us"
    return Figure(f"{percentile}, µs", lambda run: run["latency"]["end_to_end"][key], None, at_most)


def gb_per_cpu(at_least: float | None = None) -> Figure:
    return Figure("GB per CPU s", lambda run: 1 / run["broker"]["cpu_seconds_per_gb"], at_least)


def memory(at_most: float) -> Figure:
    return Figure("MB resident", lambda run: run["bytes"] / 1e6, at_most=at_most)


PER_CPU = Figure(
    "requests per CPU s", lambda run: run["produced"]["requests"] / run["broker"]["cpu_seconds"], 0.8
)
# Until retention frees pages as fast as they are written, each is new, and a virtual machine gets it from its host.
UNTIL_FILES_GO = 4
FETCH = bench(f"consume {LARGE} --backlog 256MiB --fetch-size 960KiB")
KEYED = "produce --record-size 100 --keys 1000 --batch-records 10 --request-batches 64 --partitions 64"

AGAINST_KAFKA = {
    "small": Row(
        "Produce, one 1 KiB record a request, 8 connections with 5 in flight",
        bench(f"{SMALL} --connections 8"),
        (requests(5),),
        lead_seconds=UNTIL_FILES_GO,
        floor=FLOOR,
    ),
    "keyed": Row(
        "Keyed: ten 100-byte records for each of 64 partitions in a request, 4 connections",
        bench(KEYED),
        (requests(4),),
        floor=FLOOR,
    ),
    "large": Row(
        "Produce, 1 MB batches, 4 connections with 2 in flight",
        bench(f"produce {LARGE} --connections 4 --in-flight 2"),
        (gb_per_cpu(1.6), Figure("MB/s", lambda run: run["produced"]["megabytes_per_second"])),
        lead_seconds=UNTIL_FILES_GO,
        floor=FLOOR,
    ),
    "fetch": Row(
        "Fetch of a cached backlog, 1 MB at a time",
        FETCH,
        (gb_per_cpu(1.7), Figure("MB/s", lambda run: run["consumed"]["megabytes_per_second"])),
        floor=FLOOR,
    ),
    "durable": Row(
        "`flush.messages=1`: one 1 KiB record a request over 64 partitions, 16 connections",
        bench(f"{SMALL} --connections 16 --partitions 64 --topic-config flush.messages=1"),
        (requests(8),),
        SYNCING_KAFKA,
        floor=FLOOR,
        warmup_share=0.5,
    ),
    "latency": Row(
        "Producer to consumer at 5,000 records/s of 1 KiB",
        bench(trials.LATENCY),
        (latency("p50", 1 / 4), latency("p99", 1 / 5)),
        subject=QUICK_SPOOL,
        floor=Contender("floor", "floor", ("10000",)),
        # At this rate the JIT gets few calls to go by.
        warmup_share=1,
    ),
    "disturbed": Row(
        "The same while a cold backlog is read at 50 MB/s and a topic is compacted",
        trials.disturbed_latency,
        (
            latency("p50"),
            latency("p99", 1 / 5),
            Figure("MB from the disk", lambda run: run["disk_bytes"] / 1e6),
        ),
        subject=QUICK_SPOOL,
        warmup_share=0,
    ),
    "commits": Row(
        "Offset commits, 8 connections, each for its own group with one in flight",
        trials.commits,
        (rate("commits/s", 3),),
        # Its coordinator shares little code with the other loads, and is slow to compile.
        warmup_share=1.5,
    ),
    "transactions": Row(
        "Transactions of one 1 KiB record, 16 producers over 4 partitions",
        bench("transactions --connections 16 --partitions 4"),
        (Figure("commits/s", lambda run: run["produced"]["requests_per_second"], 3),),
        warmup_share=1.5,
    ),
    "crowd": Row(
        "10,000 partitions and 5,000 connections, all busy with 1 KiB requests",
        crowd(10_000, 5_000, 5_000),
        (memory(1 / 5), rate("requests/s")),
        NEW_KAFKA,
    ),
    "restart": Row(
        "`kill -9` in the middle of writing, with 10 GB in 1,000 partitions: until all take a record",
        trials.restart(1_000, 10e9),
        (Figure("s", lambda run: run["seconds"], at_most=1 / 10),),
        NEW_KAFKA,
        is_cold=True,
    ),
    "start": Row(
        "Start to first acknowledged record; memory when idle after it",
        trials.first_record,
        (Figure("ms", lambda run: run["seconds"] * 1e3, at_most=1 / 20), memory(1 / 10)),
        NEW_KAFKA,
        is_cold=True,
    ),
}

WITH_KAFKAS_TOOLS = {
    # The client is the limit here, and polling would fill the rest of the broker's time.
    "tool-small": Row(
        "`ProducerPerformance`, one 1 KiB record a request, without polling",
        kafka_tools.producer_performance(150_000, "batch.size=0", "linger.ms=0"),
        (rate("records/s"), Figure("records per CPU s", lambda run: run["per_cpu_second"])),
        subject=SLEEPING_SPOOL,
        warmup_share=1,
    ),
    "tool-large": Row(
        "`ProducerPerformance`, 1 MB batches",
        kafka_tools.producer_performance(2_000_000, "batch.size=1000000", "linger.ms=100"),
        (Figure("GB per CPU s", lambda run: run["per_cpu_second"] * 1024 / 1e9), rate("records/s")),
    ),
    "tool-latency": Row(
        "`EndToEndLatency`, 1 KiB",
        kafka_tools.end_to_end_latency,
        (Figure("mean, µs", lambda run: run["mean_us"]),),
        subject=QUICK_SPOOL,
        warmup_share=1.5,
    ),
}

AGAINST_ITSELF = {
    "crowd-idle": Row(
        "8 busy connections among 5,000, with 10,000 partitions, against 8 with 8",
        crowd(10_000, 5_000, 8),
        (rate("requests/s", 0.8),),
        Contender("few"),
        baseline_trial=crowd(8, 8, 8),
    ),
    "crowd-busy": Row(
        "The same with all 5,000 busy",
        crowd(10_000, 5_000, 5_000),
        (rate("requests/s", 0.8),),
        Contender("few"),
        baseline_trial=crowd(8, 8, 8),
    ),
    "shards-spread": Row(
        "Two shards against one: 1 KiB requests from 32 connections, each over 8 partitions",
        bench(f"{SMALL} --connections 32 --partitions 8"),
        (PER_CPU, requests()),
        SPOOL,
        TWO_SHARDS,
    ),
    # Flat out, the second shard takes CPU from the load, and the first then polls or gets smaller batches.
    "shards-paced": Row(
        "The same at 50,000 requests/s for both, without polling",
        bench(f"{SMALL} --connections 32 --partitions 8 --rate 50000 --spin 0"),
        (PER_CPU,),
        SLEEPING_SPOOL,
        Contender("two shards", settings=("spool.spin.us=0",), cores=2),
    ),
    "shards-one": Row(
        "Flat out from 8 connections to 1 partition, to whose shard they move",
        bench(f"{SMALL} --connections 8"),
        (PER_CPU, requests()),
        SPOOL,
        TWO_SHARDS,
    ),
    "sendfile": Row(
        "Fetch of a cached backlog, `sendfile` against `copy`",
        FETCH,
        (Figure("CPU s/GB", lambda run: run["broker"]["cpu_seconds_per_gb"], at_most=0.6),),
        Contender("copy", settings=("spool.fetch.path=copy",)),
        Contender("sendfile", settings=("spool.fetch.path=sendfile",)),
    ),
}

# An older binary may have only one back end, so --before leaves these as they are.
BACK_ENDS = {
    "threads": Row(
        "One 1 KiB record a request, 8 connections with 5 in flight",
        bench(f"{SMALL} --connections 8"),
        (requests(0.7), replace(PER_CPU, at_least=None)),
        URING,
        THREADS,
        lead_seconds=UNTIL_FILES_GO,
    ),
    "threads-spread": Row(
        "The same over 64 partitions, from 16 connections",
        bench(f"{SMALL} --connections 16 --partitions 64"),
        (requests(0.7), replace(PER_CPU, at_least=None)),
        URING,
        THREADS,
    ),
}

ROWS = AGAINST_KAFKA | WITH_KAFKAS_TOOLS | AGAINST_ITSELF | BACK_ENDS
