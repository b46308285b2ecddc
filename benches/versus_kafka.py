#!/usr/bin/env python3
"""Measures spool beside Apache Kafka, and prints a Markdown table against spool's targets.

Both brokers start from the same properties, on the same CPU, and take the same load from
`spool bench` on another CPU. Each is warmed up, they take turns, and the table has medians.
Build with `cargo build --release` first. The default run takes about 20 minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from comparison import (
    KAFKA_SCRIPT,
    LARGE,
    ROOT,
    SETTLE_SECONDS,
    SMALL,
    STORAGE_AND_SOCKETS,
    Failure,
    Figure,
    Result,
    bench_load,
    disk_notes,
    find_kafka,
    output_of,
    parse_arguments,
    publish,
    run_main,
    say,
    say_result,
    table_head,
    table_rows,
    turns,
)

START_TIMEOUT_SECONDS = 120
# One thread of each kind is Kafka's best on one core. spool ignores the keys that it has no use for.
PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
log.dirs=data
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
num.network.threads=1
num.io.threads=1
group.coordinator.threads=1
group.coordinator.append.linger.ms=0
add.partitions.to.txn.retry.backoff.ms=1
"""


@dataclass(frozen=True)
class Contender:
    name: str
    settings: tuple[str, ...] = ()
    cores: int = 1
    is_kafka: bool = False


KAFKA = Contender("Kafka", is_kafka=True)
# Each of its I/O threads waits for one sync at a time.
SYNCING_KAFKA = Contender("Kafka", ("num.io.threads=16",), is_kafka=True)
SPOOL = Contender("spool")
COPY = Contender("spool, copy", ("spool.fetch.path=copy",))
SENDFILE = Contender("spool, sendfile", ("spool.fetch.path=sendfile",))
TWO_SHARDS = Contender("spool, two shards", cores=2)


@dataclass(frozen=True)
class Row:
    title: str
    load: str
    figures: tuple[Figure, ...]
    baseline: Contender = KAFKA
    subject: Contender = SPOOL
    # Of --kafka-warmup, for this load.
    warmup_share: float = 0.25


def requests(at_least: float | None = None) -> Figure:
    return Figure("requests/s", lambda run: run["produced"]["requests_per_second"], at_least)


def latency(percentile: str, at_most: float) -> Figure:
    key = f"{percentile}_us"
    return Figure(f"{percentile}, µs", lambda run: run["latency"]["end_to_end"][key], None, at_most)


GB_PER_CPU = Figure("GB per CPU s", lambda run: 1 / run["broker"]["cpu_seconds_per_gb"], 1.3)
FETCH = f"consume {LARGE} --backlog 256MiB --fetch-size 960KiB"
# Not for `spool bench`, but for commit_load.rs.
COMMITS = "commits"

ROWS = {
    "small": Row(
        "Produce, one 1 KiB record a request, 8 connections with 5 in flight, 1 partition",
        f"{SMALL} --connections 8",
        (requests(3),),
    ),
    "small-spread": Row(
        "The same over 8 partitions", f"{SMALL} --connections 8 --partitions 8", (requests(3),)
    ),
    "keyed": Row(
        "Keyed: ten 100-byte records for each of 64 partitions in a request, 4 connections",
        "produce --record-size 100 --keys 1000 --batch-records 10 --request-batches 64 --partitions 64",
        (requests(4),),
    ),
    "durable": Row(
        "`flush.messages=1`: one 1 KiB record a request over 64 partitions, 16 connections",
        f"{SMALL} --connections 16 --partitions 64 --topic-config flush.messages=1",
        (requests(8),),
        SYNCING_KAFKA,
        # It is a process of its own.
        warmup_share=1.25,
    ),
    "large": Row(
        "Produce, 1 MB batches, 4 connections with 2 in flight",
        f"produce {LARGE} --connections 4 --in-flight 2",
        (GB_PER_CPU, Figure("MB/s", lambda run: run["produced"]["megabytes_per_second"])),
    ),
    "fetch": Row(
        "Fetch of a cached backlog, 1 MB at a time",
        FETCH,
        (GB_PER_CPU, Figure("MB/s", lambda run: run["consumed"]["megabytes_per_second"])),
    ),
    "sendfile": Row(
        "The same fetch, `sendfile` against `copy`",
        FETCH,
        (Figure("CPU s/GB", lambda run: run["broker"]["cpu_seconds_per_gb"], at_most=0.6),),
        COPY,
        SENDFILE,
    ),
    "latency": Row(
        "Producer to consumer at 5,000 records/s of 1 KiB",
        "end-to-end --record-size 1KiB --batch-records 1 --connections 1 --rate 5000",
        (latency("p50", 0.5), latency("p99", 1)),
        # At this rate the JIT gets few calls to go by.
        warmup_share=1,
    ),
    "commits": Row(
        "Offset commits, 8 connections, each for its own group with one in flight",
        COMMITS,
        (Figure("commits/s", lambda run: run["commits_per_second"], 3),),
        # Its coordinator shares little code with the other loads, and is slow to compile.
        warmup_share=1.5,
    ),
    "transactions": Row(
        "Transactions of one 1 KiB record, 16 producers over 4 partitions",
        "transactions --connections 16 --partitions 4",
        (Figure("commits/s", lambda run: run["produced"]["requests_per_second"], 3),),
        warmup_share=1.5,
    ),
    # One request, due at once; then the broker idles for the rest of the two seconds.
    "start": Row(
        "Start to first acknowledged record; memory when idle after it",
        "produce --connections 1 --rate 1 --batch-records 2 --warmup 0 --duration 2s",
        (
            Figure("ms", lambda run: run["first_ack_seconds"] * 1e3, at_most=1 / 20),
            Figure("MB resident", lambda run: run["idle_memory_bytes"] / 1e6, at_most=1 / 10),
        ),
    ),
    "shards-one": Row(
        "Two shards against one: 1 KiB requests over 8 partitions, one connection with 40 in flight",
        "produce --record-size 1KiB --batch-records 1 --in-flight 40 --connections 1 --partitions 8",
        (requests(),),
        SPOOL,
        TWO_SHARDS,
    ),
    "shards-many": Row(
        "Two shards against one: the same, 32 connections with 5 in flight",
        f"{SMALL} --connections 32 --partitions 8",
        (requests(),),
        SPOOL,
        TWO_SHARDS,
    ),
}


@dataclass
class Broker:
    process: subprocess.Popen[bytes]
    port: int
    directory: Path
    started: float

    def log_tail(self) -> str:
        lines = (self.directory / "broker.log").read_text(errors="replace").splitlines()
        return "\n".join(lines[-15:])

    def await_port(self) -> None:
        while self.process.poll() is None and time.time() < self.started + START_TIMEOUT_SECONDS:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.002)
        raise Failure(f"the broker did not start; its log ends:\n{self.log_tail()}")

    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


@dataclass
class Bench:
    args: argparse.Namespace
    broker_cpus: list[int]
    load_cpu: int
    notes: list[str] = field(default_factory=list)
    host: Result = field(default_factory=dict)

    @contextlib.contextmanager
    def start(self, contender: Contender) -> Iterator[Broker]:
        with tempfile.TemporaryDirectory(prefix="spool-versus-", dir=self.args.dir) as name:
            directory = Path(name)
            port, controller_port = free_ports()
            properties = PROPERTIES.format(port=port, controller_port=controller_port)
            own = "\n".join(contender.settings) if contender.is_kafka else ""
            (directory / "server.properties").write_text(properties + STORAGE_AND_SOCKETS + own)
            command: list[str | Path]
            if contender.is_kafka:
                output_of([KAFKA_SCRIPT, "format", directory / "server.properties"], directory)
                command = [KAFKA_SCRIPT, "server", "server.properties"]
            else:
                # spool would take the caller's KAFKA_* variables for settings.
                command = ["env", "-i", self.args.spool, "serve", "server.properties"]
                settings = [f"spool.cores={contender.cores}", *self.args.override]
                for setting in (*settings, *contender.settings):
                    command += ["--override", setting]
            # A child inherits the affinity that its parent has at that moment.
            os.sched_setaffinity(0, self.broker_cpus[: contender.cores])
            with (directory / "broker.log").open("wb") as log:
                started = time.time()
                process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
            try:
                os.sched_setaffinity(0, [self.load_cpu])
                broker = Broker(process, port, directory, started)
                broker.await_port()
                yield broker
            finally:
                # Its data is about to be deleted, so a clean shutdown would only cost time.
                process.kill()
                process.wait()

    def load(self, broker: Broker, name: str, flags: str, output: Path | None = None) -> Result:
        output = output or broker.directory / "warm-up.json"
        if flags.startswith(COMMITS):
            return self.commit_load(broker, flags, output)
        target = ["--bootstrap-server", f"127.0.0.1:{broker.port}", "--broker-pid", str(broker.process.pid)]
        if flags.startswith("consume"):
            target += ["--broker-log-dir", str(broker.directory / "data")]
        try:
            result = bench_load(self.args.spool, [*flags.split(), *target], name, output)
        except Failure as failure:
            raise Failure(f"{failure}\n{name}'s log ends:\n{broker.log_tail()}") from None
        self.host = result["host"]
        return result

    def commit_load(self, broker: Broker, flags: str, output: Path) -> Result:
        program = broker.directory / "commit_load"
        if not program.exists():
            output_of(["rustc", "-O", "--edition=2024", "-o", program, ROOT / "benches/commit_load.rs"])
        _, _, warmup, _, duration = (word.removesuffix("s") for word in flags.split())
        rate = output_of([program, f"127.0.0.1:{broker.port}", "8", warmup, duration])
        result: Result = {"commits_per_second": float(rate), "warnings": []}
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(result))
        return result

    def measure(self, key: str, contender: Contender, repeat: int, broker: Broker) -> Result:
        row = ROWS[key]
        timing = "" if key == "start" else f" --warmup 1s --duration {self.args.duration}s"
        output = self.args.output / f"{key}-{contender.name.replace(', ', '-')}-{repeat + 1}.json"
        result = self.load(broker, contender.name, row.load + timing, output)
        if key == "start":
            acknowledged = result["started_unix_seconds"] + result["latency"]["ack"]["max_us"] / 1e6
            result["first_ack_seconds"] = acknowledged - broker.started
            result["idle_memory_bytes"] = broker.resident_bytes()
        where = f"{key}, {contender.name}, run {repeat + 1}"
        self.notes += [f"{where}: {warning}" for warning in result["warnings"]]
        say_result(where, row.figures, result)
        return result

    def run_row(self, key: str, kafka: Broker | None) -> dict[Contender, list[Result]]:
        row = ROWS[key]
        sides = [side for side in (row.baseline, row.subject) if self.includes(side)]
        results: dict[Contender, list[Result]] = {side: [] for side in sides}
        with contextlib.ExitStack() as stack:
            warm: dict[Contender, Broker] = {}
            for side in sides if key != "start" else []:
                warm[side] = kafka if kafka and side == KAFKA else stack.enter_context(self.start(side))
                for_kafka = self.args.kafka_warmup * row.warmup_share
                seconds = for_kafka if side.is_kafka else min(self.args.duration, 2)
                say(f"{key}: warming {side.name} for {seconds:g} s")
                self.load(warm[side], side.name, f"{row.load} --warmup 0 --duration {seconds}s")
            for repeat, side in turns(sides, self.args.repeats):
                time.sleep(SETTLE_SECONDS)
                running = contextlib.nullcontext(warm[side]) if warm else self.start(side)
                with running as broker:
                    results[side].append(self.measure(key, side, repeat, broker))
        return results

    def includes(self, contender: Contender) -> bool:
        return not (contender.is_kafka and self.args.spool_only)

    def run(self) -> dict[str, dict[Contender, list[Result]]]:
        keys = [key for key in ROWS if key in self.args.rows]
        with_kafka = [key for key in keys if ROWS[key].baseline == KAFKA and key != "start"]
        results = {}
        if with_kafka and self.includes(KAFKA):
            with self.start(KAFKA) as kafka:
                seconds = self.args.kafka_warmup
                say(f"warming Kafka's JIT for {seconds:g} s")
                self.load(kafka, KAFKA.name, f"{ROWS['small'].load} --warmup 0 --duration {seconds}s")
                results = {key: self.run_row(key, kafka) for key in with_kafka}
        return {key: results.get(key) or self.run_row(key, None) for key in keys}


def free_ports() -> tuple[int, int]:
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]


def markdown(bench: Bench, results: dict[str, dict[Contender, list[Result]]]) -> str:
    lines = table_head("Baseline")
    for key, by_side in results.items():
        row = ROWS[key]
        baseline, subject = (by_side.get(side, []) for side in (row.baseline, row.subject))
        lines += table_rows(row.title, row.figures, baseline, subject)
    args, host = bench.args, bench.host
    method = (
        f"Medians of {args.repeats} alternating runs of {args.duration:g} s, with their range. "
        "The baseline is Kafka unless the row names another. "
        f"The broker is on CPU {bench.broker_cpus[0]} and the load on CPU {bench.load_cpu}; "
        f"a second shard is on CPU {bench.broker_cpus[1]}. "
    )
    if host:
        method += f"{host['cpus']} CPUs ({host['cpu_model']}), Linux {host['kernel']}."
    lines += ["", method]
    if args.override:
        lines.append(f"spool ran with `{' '.join(args.override)}`.")
    if bench.notes:
        lines += ["", *(f"- {note}" for note in bench.notes)]
    return "\n".join(lines) + "\n"


def main() -> None:
    args = parse_arguments(__doc__, list(ROWS), "versus-kafka")
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise Failure("this needs two CPUs, one for the broker and one for the load")
    # Like Ctrl-C, this unwinds through the code that stops the brokers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    bench = Bench(args, broker_cpus=cpus[:2], load_cpu=cpus[-1])
    bench.notes += disk_notes(args)
    if not args.spool_only and any(ROWS[key].baseline.is_kafka for key in args.rows):
        bench.notes += find_kafka(args)
    publish(args, markdown(bench, bench.run()))


if __name__ == "__main__":
    run_main(main)
