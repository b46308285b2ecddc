#!/usr/bin/env python3
"""Checks that spool's costs grow no faster than its work, and not at all with time.

`growth` sets the costs of ten times the partitions, connections and bytes beside the usual ones. `soak` keeps
mixed loads on one broker, and watches its memory and descriptors. Either fails if a cost grows too fast. Build
with `cargo build --release` first.
"""

import argparse
import os
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from brokers import Broker, Contender, running
from common import LARGE, RETAINED, SMALL, say
from launcher import ROOT, Failure, run_main
from starts import fill, seconds_to_serve

Costs = dict[str, float]
# Ten times the work may cost this many times as much: the runs are single, and noisy.
MOST_GROWTH = 15
# By how much the last third of a soak may exceed the one before.
MOST_DRIFT = 1.1


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def restarts(broker: Broker, topic: str) -> Costs:
    broker.kill()
    costs = {"start after `kill -9`, s": seconds_to_serve(broker, topic)}
    stopping, began = broker.require_running(), time.monotonic()
    stopping.terminate()
    # Without a timeout, with which Python would poll.
    stopping.wait()
    costs["stop, s"] = time.monotonic() - began
    broker.reap()
    costs["start, s"] = seconds_to_serve(broker, topic)
    return costs


def peak(broker: Broker) -> Costs:
    return {"memory, MB": broker.memory_bytes("VmHWM") / 1e6}


def of_partitions(broker: Broker, count: int) -> Costs:
    began = time.monotonic()
    topic = fill(broker, count * 1200, f"--partitions {count} --connections 1 --in-flight 100")
    costs, before = {"make, and write to each, s": time.monotonic() - began}, broker.cpu_seconds()
    time.sleep(5)
    costs["CPU in 5 idle s, ms"] = (broker.cpu_seconds() - before) * 1e3
    return costs | peak(broker) | restarts(broker, topic)


def of_connections(broker: Broker, count: int) -> Costs:
    began = time.monotonic()
    fill(broker, count * 50_000, f"--partitions 100 --producer-partitions 1 --connections {count}")
    return {"connect and write 50 kB each, s": time.monotonic() - began} | peak(broker)


def of_megabytes(broker: Broker, count: int) -> Costs:
    before = broker.cpu_seconds()
    topic = fill(broker, count * 1e6, "--partitions 100 --batch-records 128")
    return {"write, CPU s": broker.cpu_seconds() - before} | peak(broker) | restarts(broker, topic)


def growth(args: argparse.Namespace) -> None:
    print("| Work | Cost | Usual | Ten times | Ratio |\n|---|---|--:|--:|--:|")
    worst = 0.0
    for unit, usual, costs_of in (
        ("partitions", 1000, of_partitions),
        ("connections", 500, of_connections),
        ("MB in 100 partitions", 1000, of_megabytes),
    ):
        both = []
        for count in (usual, 10 * usual):
            with running(Contender("spool"), args) as broker:
                both.append(costs_of(broker, count))
        for index, (name, small) in enumerate(both[0].items()):
            large, title = both[1][name], "" if index else f"{usual:,} {unit}"
            print(
                f"| {title} | {name} | {number(small)} | {number(large)} | {number(large / small)}x |",
                flush=True,
            )
            worst = max(worst, large / small)
    if worst > MOST_GROWTH:
        raise Failure(f"a cost grew {worst:.0f} times")


COMPACTED = "--topic-config cleanup.policy=compact --topic-config segment.bytes=1048576"
# One at a time, each in a topic that it makes and deletes, beside a load that lasts throughout.
PASSING = (
    f"{SMALL} --connections 16 --partitions 64 --rate 5000 --spin 0 --duration 5s",
    f"end-to-end {LARGE} --rate 20000 --spin 0 --readers 2 --compression lz4 --duration 5s {RETAINED}",
    "end-to-end --connections 200 --partitions 200 --rate 2000 --spin 0 --duration 5s",
    "events --rate 2000 --spin 0 --duration 2s",
    "transactions --connections 4 --partitions 4 --duration 1s",
    "commits --connections 8 --duration 500ms",
    f"produce --keys 3000 --rate 2000 --spin 0 --duration 5s {COMPACTED}",
)
LASTING = f"end-to-end --connections 4 --partitions 4 --rate 2000 --spin 0 {RETAINED}"


def passing_loads(broker: Broker, until: float) -> Iterator[tuple[int, int]]:
    """Yields the resident bytes and the descriptors after each round."""
    while time.monotonic() < until:
        for load in PASSING:
            broker.bench(f"{load} --warmup 0")
        # Deleted files close in the background.
        time.sleep(3)
        yield broker.memory_bytes("VmRSS"), broker.descriptors()


def soak(args: argparse.Namespace) -> None:
    # Ids that nobody uses any more are kept for a week by default, which is growth, and no leak.
    settings = (
        "transactional.id.expiration.ms=60000",
        "group.initial.rebalance.delay.ms=0",
        "spool.spin.us=0",
    )
    with running(Contender("spool", settings=settings, cores=2), args) as broker:
        seconds, lasted, samples = args.minutes * 60, [], []
        load = f"{LASTING} --warmup 0 --duration {seconds}s"
        thread = threading.Thread(target=lambda: lasted.append(broker.bench(load)), daemon=True)
        thread.start()
        for sample in passing_loads(broker, time.monotonic() + seconds):
            say(f"{sample[0] / 1e6:.1f} MB, {sample[1]} descriptors")
            samples.append(sample)
        thread.join()
    if not lasted or len(samples) < 3:
        raise Failure("the lasting load failed, or the soak was too short")
    print(f"{len(samples)} rounds. Medians:\n\n| | First third | Second | Last |\n|---|--:|--:|--:|")
    for name, column, unit in (("Memory, MB", 0, 1e6), ("Descriptors", 1, 1)):
        values = [sample[column] / unit for sample in samples]
        thirds = [
            statistics.median(values[len(values) * n // 3 : len(values) * (n + 1) // 3]) for n in range(3)
        ]
        print(f"| {name} | " + " | ".join(map(number, thirds)) + " |")
        if thirds[2] > thirds[1] * MOST_DRIFT:
            raise Failure(f"{name} is still growing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["growth", "soak"])
    parser.add_argument("--minutes", type=float, default=30, help="of the soak (default: 30)")
    parser.add_argument("--spool", type=Path, default=ROOT / "target/release/spool", help="the binary")
    parser.add_argument("--dir", type=Path, help="where the broker keeps its data (default: $TMPDIR or /tmp)")
    parser.set_defaults(override=[], cpus=sorted(os.sched_getaffinity(0)))
    args = parser.parse_args()
    args.spool = args.spool.resolve()
    (growth if args.check == "growth" else soak)(args)


if __name__ == "__main__":
    run_main(main)
