#!/usr/bin/env python3
"""Measures three nodes of spool beside three of Apache Kafka, and prints a table against spool's targets.

Both clusters start from the same properties and take the same clients, and everything shares the machine's
CPUs. They take turns, and the table has medians. Build with `cargo build --release` first. It runs in network
namespaces of its own, and needs nftables. The default run takes about 20 minutes.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from chaos import tasks
from chaos.cluster import Cluster
from chaos.network import Host, Network, go_private, is_private, loopback
from comparison import (
    BEFORE,
    LARGE,
    SETTLE_SECONDS,
    SMALL,
    STORAGE_AND_SOCKETS,
    Figure,
    Result,
    bench_load,
    disk_notes,
    find_kafka,
    parse_arguments,
    publish,
    run_main,
    say,
    say_result,
    settings_note,
    table_head,
    table_rows,
    turns,
    without_targets,
)
from pauses import Rig

KAFKA, SPOOL = "Kafka", "spool"
# For the rates. The pauses are measured with the default of every setting.
TUNED = (
    STORAGE_AND_SOCKETS + "replica.socket.receive.buffer.bytes=-1\nnum.network.threads=1\nnum.io.threads=1\n"
)
REPLICATED = "--replicas 3 --acks all --topic-config min.insync.replicas=2"


@dataclass(frozen=True)
class Rate:
    title: str
    load: str
    figures: tuple[Figure, ...]
    # Of --kafka-warmup, for this load.
    warmup_share: float


@dataclass(frozen=True)
class Pause:
    title: str
    trial: Callable[[Rig], Result]
    figures: tuple[Figure, ...]
    # Such a trial has many events of its own.
    runs_once: bool = False


def acknowledged(percentile: str, at_most: float | None = None) -> Figure:
    return Figure(f"{percentile}, µs", lambda run: run["latency"]["ack"][f"{percentile}_us"], at_most=at_most)


def pause(at_most: float | None = None) -> Figure:
    return Figure("pause, ms", lambda run: run["pause_ms"], at_most=at_most)


RECORDS = Figure("records/s", lambda run: run["produced"]["records_per_second"], 5)
RATES = {
    "small": Rate(
        "Produce, one 1 KiB record a request, 8 producers with 5 in flight, 1 partition",
        f"{SMALL} --connections 8",
        (RECORDS,),
        # Three JVMs compile on the same CPUs.
        warmup_share=2,
    ),
    "small-spread": Rate(
        "The same over 3 partitions", f"{SMALL} --connections 8 --partitions 3", (RECORDS,), 0.5
    ),
    "latency": Rate(
        "Produce at 1,000 records/s of 1 KiB, 1 partition",
        f"{SMALL} --connections 1 --rate 1000 --spin 0",
        (acknowledged("p50", 0.5), acknowledged("p99")),
        warmup_share=0.75,
    ),
    "large": Rate(
        "Produce, 1 MB batches, 4 producers with 2 in flight, 1 partition",
        f"produce {LARGE} --connections 4 --in-flight 2",
        (
            Figure(
                "GB per CPU s",
                lambda run: run["produced"]["megabytes_per_second"] / 1e3 / run["nodes_cpus"],
                1.5,
            ),
            Figure("MB/s", lambda run: run["produced"]["megabytes_per_second"]),
        ),
        warmup_share=0.33,
    ),
}
PAUSES = {
    "kill": Pause("`kill -9` of the leader", Rig.kill_leader, (pause(0.333),)),
    "kill-controller": Pause(
        "The same when it is the active controller", Rig.kill_controller, (pause(0.333),)
    ),
    "freeze": Pause("SIGSTOP of the leader", Rig.freeze_leader, (pause(1),)),
    "freeze-controller": Pause(
        "The same when it is the active controller", Rig.freeze_controller, (pause(1),)
    ),
    "cut": Pause("The leader's link is cut", Rig.cut_leader, (pause(1),)),
    "rolling": Pause("A rolling restart with SIGTERM", Rig.rolling_restart, (pause(),), runs_once=True),
    "busy": Pause(
        "No fault, and every CPU overloaded",
        Rig.overload,
        (Figure("failovers", lambda run: run["failovers"], never=True), pause()),
        runs_once=True,
    ),
}


@contextlib.contextmanager
def cpu_samples(cluster: Cluster) -> Iterator[list[tuple[float, float]]]:
    """The time, and the CPU seconds of all nodes by then, with io_uring's workers and the JVM's own threads."""
    # As clock_getcpuclockid(3) makes them.
    clocks = [~node.pid << 3 | 2 for node in cluster.nodes]
    samples: list[tuple[float, float]] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append((time.time(), sum(map(time.clock_gettime, clocks))))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@dataclass
class Bench:
    args: argparse.Namespace
    sides: Sequence[str]
    notes: list[str]
    results: dict[str, dict[str, list[Result]]] = field(default_factory=dict)

    @contextlib.contextmanager
    def start(self, side: str, hosts: Sequence[Host], settings: str) -> Iterator[tuple[Cluster, Path]]:
        spool = {KAFKA: None, BEFORE: self.args.before, SPOOL: self.args.spool}[side]
        if spool:
            settings += "\n".join([*self.args.override, ""])
        with tempfile.TemporaryDirectory(prefix="spool-versus-", dir=self.args.dir) as folder:
            cluster = Cluster(hosts, Path(folder), spool, settings)
            with contextlib.closing(cluster):
                cluster.start()
                yield cluster, Path(folder)

    def record(self, key: str, side: str, repeat: int, result: Result) -> None:
        where = f"{key}, {side}, run {repeat + 1}"
        say_result(where, (RATES | PAUSES)[key].figures, result)
        self.notes += [f"{where}: {warning}" for warning in result.get("warnings", [])]
        self.results.setdefault(key, {}).setdefault(side, []).append(result)
        (self.args.output / f"{key}-{side}-{repeat + 1}.json").write_text(json.dumps(result))

    def load(self, side: str, cluster: Cluster, folder: Path, flags: str) -> Result:
        command = [*flags.split(), *REPLICATED.split(), "--bootstrap-server", cluster.bootstrap]
        cluster.wait(cluster.why_degraded)
        with cpu_samples(cluster) as samples:
            result = bench_load(self.args.spool, command, side, folder / "result.json")
        inside = [
            each
            for each in samples
            if 0 <= each[0] - result["started_unix_seconds"] <= result["measured_seconds"]
        ]
        (first_time, first_cpu), (last_time, last_cpu) = inside[0], inside[-1]
        result["nodes_cpus"] = (last_cpu - first_cpu) / (last_time - first_time)
        return result

    def measure_rates(self, keys: Sequence[str]) -> None:
        with contextlib.ExitStack() as stack:
            running = {
                side: stack.enter_context(self.start(side, loopback(subnet, 3), TUNED))
                for subnet, side in enumerate(self.sides, 1)
            }
            for key, row in RATES.items():
                # Kafka's JIT needs the first load whichever rows are asked for.
                for side in self.sides if key in keys or key == "small" else []:
                    seconds = self.args.kafka_warmup * row.warmup_share if side == KAFKA else 2
                    say(f"{key}: warming {side} for {seconds:g} s")
                    self.load(side, *running[side], f"{row.load} --warmup 0 --duration {seconds}s")
                for repeat, side in turns(self.sides, self.args.repeats if key in keys else 0):
                    time.sleep(SETTLE_SECONDS)
                    flags = f"{row.load} --warmup 1s --duration {self.args.duration}s"
                    self.record(key, side, repeat, self.load(side, *running[side], flags))

    def measure_pauses(self, keys: Sequence[str]) -> None:
        with contextlib.ExitStack() as stack:
            rigs = {}
            for subnet, side in enumerate(self.sides, 1):
                network = Network(subnet, 3)
                cluster, folder = stack.enter_context(self.start(side, network.hosts, ""))
                rigs[side] = stack.enter_context(
                    contextlib.closing(Rig(cluster, network, folder, self.args.spool))
                )
            for key in keys:
                for repeat, side in turns(self.sides, 1 if PAUSES[key].runs_once else self.args.repeats):
                    self.record(key, side, repeat, PAUSES[key].trial(rigs[side]))

    def markdown(self) -> str:
        baseline = BEFORE if self.args.before else KAFKA
        lines = table_head(baseline)
        for key, by_side in self.results.items():
            row = (RATES | PAUSES)[key]
            figures = without_targets(row.figures) if self.args.before else row.figures
            lines += table_rows(row.title, figures, by_side.get(baseline, []), by_side[SPOOL])
        method = f"Medians of {self.args.repeats} alternating runs, with their range. "
        lines += ["", method + f"{len(os.sched_getaffinity(0))} CPUs, Linux {os.uname().release}."]
        lines.append(settings_note(self.args))
        return "\n".join([*lines, "", *(f"- {note}" for note in self.notes)]) + "\n"


def main() -> None:
    args = parse_arguments(__doc__, [*RATES, *PAUSES], "cluster-versus-kafka")
    rates, pauses = ([key for key in rows if key in args.rows] for rows in (RATES, PAUSES))
    notes = disk_notes(args) + ([] if args.spool_only else find_kafka(args))
    if pauses and not is_private():
        tasks.prepare(tasks.JAVA)
    go_private()
    args.output.mkdir(parents=True, exist_ok=True)
    baselines = [BEFORE] if args.before else [] if args.spool_only else [KAFKA]
    bench = Bench(args, [*baselines, SPOOL], notes)
    if rates:
        bench.measure_rates(rates)
    if pauses:
        bench.measure_pauses(pauses)
    publish(args, bench.markdown())


if __name__ == "__main__":
    run_main(main)
