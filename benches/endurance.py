#!/usr/bin/env python3
"""Checks that spool's costs grow no faster than its work, and not at all with time.

`growth` sets the costs of ten times the partitions, connections and bytes beside the usual ones. `soak` keeps
mixed loads on one broker, and watches its memory and descriptors. Either fails if a cost grows too fast. Build
with `cargo build --release --features yardsticks` first.
"""

import argparse
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import trials
from brokers import Broker, Contender, running
from comparison import LARGE, SMALL, number, run_main, say
from launcher import ROOT, Failure
from trials import Run, Trial, bench, crowd_load

Costs = dict[str, float]
# Ten times the work may cost this many times as much: the runs are single, and noisy.
MOST_GROWTH = 15
# By how much the last third of a soak may exceed the one before.
MOST_DRIFT = 1.1


def timed(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return time.monotonic() - started


def restarts(broker: Broker, partitions: int) -> Costs:
    broker.kill()
    costs = {"start after `kill -9`, s": trials.seconds_to_serve(broker, partitions)}
    stopping = broker.require_running()
    stopping.terminate()
    # Without a timeout, with which Python would poll.
    costs["stop, s"] = timed(stopping.wait)
    broker.reap()
    costs["start, s"] = trials.seconds_to_serve(broker, partitions)
    return costs


def of_partitions(broker: Broker, count: int) -> Costs:
    costs = {"make, s": timed(lambda: broker.create(f"crowd-{count}", count))}
    costs["write to each, s"] = timed(lambda: crowd_load(broker, count, 100, 0, 1, 0, "0s"))
    before = broker.cpu_seconds()
    time.sleep(5)
    costs["CPU in 5 idle s, ms"] = (broker.cpu_seconds() - before) * 1e3
    return costs | {"memory, MB": broker.peak_bytes() / 1e6} | restarts(broker, count)


def of_connections(broker: Broker, count: int) -> Costs:
    broker.create("crowd-5000", 5000)
    crowd_load(broker, 5000, 100, 0, 1, 0, "0s")
    seconds = timed(lambda: crowd_load(broker, 5000, count, count, 1, 0, count * 50_000))
    return {"connect and write 50 kB each, s": seconds, "memory, MB": broker.peak_bytes() / 1e6}


def of_megabytes(broker: Broker, count: int) -> Costs:
    before = broker.cpu_seconds()
    trials.fill(broker, 100, count * 1e6)
    costs = {"write, CPU s": broker.cpu_seconds() - before, "memory, MB": broker.peak_bytes() / 1e6}
    return costs | restarts(broker, 100)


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


def compaction(run: Run) -> dict[str, float]:
    with run.broker.topic("cleanup.policy=compact", "segment.bytes=1000000") as topic:
        trials.write_keyed(run.broker, topic, 10e6)
        run.broker.console("consume", topic, "--group=soak", "--from-beginning", "--max-messages=100")
        time.sleep(run.seconds)
    return {}


# One at a time, each in a topic that it makes and deletes, beside a load that lasts throughout.
PASSING: tuple[Trial, ...] = (
    bench(f"{SMALL} --connections 16 --partitions 64 --rate 5000 --spin 0"),
    bench(f"end-to-end {LARGE} --rate 20000 --spin 0 --readers 2 --compression lz4"),
    bench("end-to-end --connections 200 --partitions 200 --rate 2000 --spin 0"),
    bench("transactions --connections 4 --partitions 4 --duration 1s --warmup 0"),
    lambda run: trials.commits(Run(run.broker, 0, 0.5, run.output)),
    compaction,
)
LASTING = bench("end-to-end --connections 4 --partitions 4 --rate 2000 --spin 0")


def passing_loads(broker: Broker, until: float) -> Iterator[tuple[int, int]]:
    """Yields the resident bytes and the descriptors after each round."""
    while time.monotonic() < until:
        for trial in PASSING:
            trial(Run(broker, 0, 5, broker.directory / "passing.json"))
        # Deleted files close in the background.
        time.sleep(3)
        yield broker.resident_bytes(), broker.descriptors()


def soak(args: argparse.Namespace) -> None:
    # Ids that nobody uses any more are kept for a week by default, which is growth, and no leak.
    settings = (
        "transactional.id.expiration.ms=60000",
        "group.initial.rebalance.delay.ms=0",
        "spool.spin.us=0",
    )
    with running(Contender("spool", settings=settings, cores=2), args) as broker:
        seconds, lasted, samples = args.minutes * 60, [], []
        run = Run(broker, 0, seconds, broker.directory / "lasting.json")
        thread = threading.Thread(target=lambda: lasted.append(LASTING(run)), daemon=True)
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
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    (growth if args.check == "growth" else soak)(args)


if __name__ == "__main__":
    run_main(main)
