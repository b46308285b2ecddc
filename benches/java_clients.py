#!/usr/bin/env python3
"""Checks `spool bench` against Kafka's Java clients: the same load must cost a broker the same CPU time.

The load is `events`. The two take turns on one CPU, and the broker has another. spool does not poll, so that its CPU
time is its work. It fails if the medians are more than 20% apart.
"""

import argparse
import statistics
import subprocess

from brokers import Broker, warmed
from common import RETAINED, begin, parse_arguments, report, say, turns
from launcher import KAFKA_SCRIPT, ROOT, Failure, run_main
from rows import KAFKA, SLEEPING_SPOOL

BROKERS = {"spool": SLEEPING_SPOOL, "kafka": KAFKA}
LOAD = f"events --spin 0 {RETAINED}"
JAVA, BENCH = "Java's clients", "spool bench"
MOST_APART = 0.2


def micros_per_record(broker: Broker, args: argparse.Namespace) -> dict[str, list[float]]:
    """The broker's CPU time in each run of each kind of client."""
    result = broker.bench(f"{LOAD} --duration 1s")
    load, topic = result["load"] | result["load"]["clients"], "java-clients"
    settings = (f"--config={key}={value}" for key, value in result["broker"]["topic_config"].items())
    broker.console("topics", "create", topic, f"--partitions={load['partitions']}", *settings)
    names = ("compression", "producers", "groups", "consumers", "rate", "record_bytes", "keys", "key_skew")
    command = [
        KAFKA_SCRIPT,
        ROOT / "benches/JavaClients.java",
        broker.address,
        topic,
        *(load[name] for name in names),
    ]
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as java:

        def run_java(seconds: float) -> float:
            assert java.stdin and java.stdout
            before = broker.cpu_seconds()
            print(seconds, file=java.stdin, flush=True)
            if not (records := java.stdout.readline()):
                raise Failure("Java's clients failed")
            return (broker.cpu_seconds() - before) * 1e6 / int(records)

        def run_bench(seconds: float) -> float:
            run = broker.bench(f"{LOAD} --duration {seconds}s")
            return float(run["broker"]["cpu_seconds"] * 1e6 / run["produced"]["records"])

        say(f"warming {JAVA}")
        run_java(args.kafka_warmup)
        costs: dict[str, list[float]] = {JAVA: [], BENCH: []}
        for _, side in turns([JAVA, BENCH], args.repeats):
            costs[side].append((run_java if side == JAVA else run_bench)(args.duration))
        return costs


def main() -> None:
    args = parse_arguments(__doc__, list(BROKERS), "java-clients")
    begin(args, needs_kafka=True)
    ratios = []
    for key in (key for key in args.rows if key == "spool" or not args.spool_only):
        with warmed(BROKERS[key], args) as broker:
            costs = micros_per_record(broker, args)
        ratios.append(statistics.median(costs[BENCH]) / statistics.median(costs[JAVA]))
        lines = [
            f"{side}: {statistics.median(it):.3g} ({min(it):.3g} to {max(it):.3g})\n"
            for side, it in costs.items()
        ]
        report(args, f"CPU µs of {broker} for each record", "".join(lines) + f"ratio: {ratios[-1]:.2f}x\n")
    if any(abs(ratio - 1) > MOST_APART for ratio in ratios):
        raise Failure(f"{BENCH} and {JAVA} are more than {MOST_APART:.0%} apart")


if __name__ == "__main__":
    run_main(main)
