#!/usr/bin/env python3
"""Measures spool beside Apache Kafka and the floor, and writes a page with the table and plots.

All start from the same properties, on the same CPU, and take the same load from another CPU. Each is warmed
up, they take turns, and the table has medians. Build with `cargo build --release --features yardsticks` first.
The default run takes about 75 minutes. Rows that --output has stay on its page, unless they run again.
With --before, an older spool takes the place of each row's baseline, and Kafka and the floor do not run.
The rows `threads` and `threads-spread` always compare the two values of spool.io in the binary of --spool.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import cluster_versus_kafka
from brokers import Broker, Contender, running
from comparison import (
    BEFORE,
    SETTLE_SECONDS,
    Result,
    disk_notes,
    find_kafka,
    output_of,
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
from launcher import Failure
from rows import AGAINST_ITSELF, AGAINST_KAFKA, BACK_ENDS, KAFKA, ROWS, WITH_KAFKAS_TOOLS, Row
from trials import Run, Trial

# This row, and what `cluster_versus_kafka.py` calls it.
CLUSTER, CLUSTER_ROW = "cluster", "small-spread"
PLOTTED = ("latency", "disturbed")


def row_of(key: str, args: argparse.Namespace) -> Row:
    """With --before, the row's subject against the same settings on that binary."""
    row = ROWS[key]
    if not args.before or key in BACK_ENDS:
        return row
    before = replace(row.subject, name=BEFORE, binary=args.before)
    # A row against itself keeps only the side that its title names first.
    return replace(
        row, figures=without_targets(row.figures), baseline=before, baseline_trial=None, floor=None
    )


def trial_of(row: Row, side: Contender) -> Trial:
    return row.baseline_trial if row.baseline_trial and side == row.baseline else row.trial


def warm(broker: Broker, trial: Trial, kafka_seconds: float) -> None:
    seconds = kafka_seconds if kafka_seconds and broker.contender.kind == "kafka" else 2
    say(f"warming {broker.contender.name}")
    trial(Run(broker, 0, seconds, broker.directory / "warm-up.json"))


@contextlib.contextmanager
def warmed(side: Contender, args: argparse.Namespace) -> Iterator[Broker]:
    with running(side, args) as broker:
        if side.kind == "kafka":
            warm(broker, ROWS["small"].trial, args.kafka_warmup)
        yield broker


def measure(key: str, args: argparse.Namespace, kafka: Broker | None) -> None:
    """Saves each run as KEY.SIDE.NUMBER.json."""
    row = row_of(key, args)
    sides = [side for side in (row.baseline, row.subject, row.floor) if side]
    sides = [side for side in sides if not (side.kind == "kafka" and args.spool_only)]
    for earlier in args.output.glob(f"{key}.*"):
        earlier.unlink()
    with contextlib.ExitStack() as stack:
        kept: dict[Contender, Broker] = {}
        for side in [] if row.is_cold else sides:
            kept[side] = kafka if kafka and side == KAFKA else stack.enter_context(warmed(side, args))
            if row.warmup_share or side.kind == "kafka":
                warm(kept[side], trial_of(row, side), args.kafka_warmup * row.warmup_share)
        for repeat, side in turns(sides, args.repeats):
            time.sleep(SETTLE_SECONDS)
            output = args.output / f"{key}.{side.name}.{repeat + 1}.json"
            with contextlib.nullcontext(kept[side]) if kept else running(side, args) as broker:
                result = trial_of(row, side)(Run(broker, row.lead_seconds, args.duration, output))
            output.write_text(json.dumps(result))
            say_result(f"{key}, {side.name}, run {repeat + 1}", row.figures, result)


def measure_cluster(args: argparse.Namespace) -> None:
    flags = [
        f"--{name.replace('_', '-')}={getattr(args, name)}"
        for name in ("repeats", "duration", "kafka_warmup", "spool", "sync")
    ]
    flags += [f"--override={setting}" for setting in args.override[1:]]
    flags += ([f"--dir={args.dir}"] if args.dir else []) + (["--spool-only"] if args.spool_only else [])
    flags += [f"--before={args.before}"] if args.before else []
    os.sched_setaffinity(0, args.cpus)
    command = [sys.executable, cluster_versus_kafka.__file__, "--rows", CLUSTER_ROW, *flags]
    if subprocess.call([*command, f"--output={args.output / CLUSTER}"], stdout=subprocess.DEVNULL) != 0:
        raise Failure("the row with three nodes failed")


def saved(args: argparse.Namespace, pattern: str) -> list[Result]:
    return [json.loads(path.read_text()) for path in sorted(args.output.glob(pattern))]


def table(args: argparse.Namespace, rows: dict[str, Row], with_floor: bool = False) -> Iterator[str]:
    for key in rows:
        row = row_of(key, args)
        baseline, subject, floor = (
            saved(args, f"{key}.{side.name}.*.json") if side else []
            for side in (row.baseline, row.subject, row.floor)
        )
        if subject:
            yield from table_rows(row.title, row.figures, baseline, subject, floor if with_floor else None)


def cluster_row(args: argparse.Namespace) -> Iterator[str]:
    title = "Three nodes on the same CPUs, 3 replicas, `acks=all`: 1 KiB requests over 3 partitions"
    sides = (BEFORE if args.before else "Kafka", "spool")
    baseline, spool = (saved(args, f"{CLUSTER}/{CLUSTER_ROW}-{side}-*.json") for side in sides)
    figures = cluster_versus_kafka.RATES[CLUSTER_ROW].figures
    if spool:
        yield from table_rows(
            title, without_targets(figures) if args.before else figures, baseline, spool, []
        )


def plot(args: argparse.Namespace, key: str) -> Iterator[str]:
    """Of each side's run with the median p99."""
    row, medians = row_of(key, args), []
    for side in filter(None, (row.baseline, row.subject, row.floor)):
        paths = list(args.output.glob(f"{key}.{side.name}.*.json"))
        paths.sort(key=lambda path: json.loads(path.read_text())["latency"]["end_to_end"]["p99_us"])
        medians += paths[len(paths) // 2 :][:1]
    if len(medians) > 1:
        page = args.output / f"{key}.html"
        output_of([args.spool, "compare", *medians, "--html", page, "--svg", page.with_suffix(".svg")])
        yield from ("", f"[![{row.title}]({key}.svg)]({page.name})")


def page(args: argparse.Namespace, notes: list[str]) -> str:
    lines, peer = [], BEFORE if args.before else "Kafka"
    first = [*table(args, AGAINST_KAFKA, True), *cluster_row(args)]
    for title, head, body in (
        (f"Against {'the older binary' if args.before else 'Kafka'}", table_head(peer, True), first),
        ("With Kafka's own tools", table_head(peer), [*table(args, WITH_KAFKAS_TOOLS)]),
        ("Against itself", table_head(BEFORE if args.before else "Baseline"), [*table(args, AGAINST_ITSELF)]),
        ("`spool.io=threads` against `uring`", table_head("uring"), [*table(args, BACK_ENDS)]),
    ):
        lines += [f"## {title}", "", *head, *body, ""] if body else []
    lines.append(
        f"Medians of alternating runs, with their range. The broker is on CPU {args.cpus[0]}, a second shard on CPU "
        f"{args.cpus[1]}, and the load on CPU {args.cpus[-1]}. Linux {os.uname().release}."
    )
    lines.append(settings_note(args))
    lines += [line for key in PLOTTED for line in plot(args, key)]
    for path in sorted(args.output.glob("*.json")):
        notes += [f"{path.stem}: {warning}" for warning in json.loads(path.read_text()).get("warnings", [])]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)]) + "\n"


def main() -> None:
    args = parse_arguments(__doc__, [*ROWS, CLUSTER], "versus-kafka")
    if len(args.cpus) < 2:
        raise Failure("this needs two CPUs, one for the broker and one for the load")
    # Like Ctrl-C, this unwinds through the code that stops the brokers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args.output.mkdir(parents=True, exist_ok=True)
    keys, notes = [key for key in ROWS if key in args.rows], disk_notes(args)
    if not args.spool_only and any(key not in AGAINST_ITSELF | BACK_ENDS for key in args.rows):
        notes += find_kafka(args)
    sharing = [key for key in keys if ROWS[key].baseline == KAFKA and not args.spool_only]
    if sharing:
        with warmed(KAFKA, args) as kafka:
            for key in sharing:
                measure(key, args, kafka)
    for key in keys:
        if key not in sharing:
            measure(key, args, None)
    if CLUSTER in args.rows:
        measure_cluster(args)
    publish(args, page(args, notes))


if __name__ == "__main__":
    run_main(main)
