"""Trials in which one of Kafka's own tools is the load."""

import functools
import re
import subprocess
import time
from pathlib import Path

from comparison import Result
from launcher import KAFKA_SCRIPT, ROOT, Failure
from trials import Run, Trial


@functools.cache
def jvm() -> subprocess.Popen[str]:
    """In a new JVM on one CPU, a tool measures mostly its own compiler. This one ends when its input does."""
    return subprocess.Popen(
        [KAFKA_SCRIPT, ROOT / "benches/WarmTools.java"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_tool(run: Run, tool: str, flags: list[str], pattern: str) -> float:
    """Returns the number in the last match of `pattern` in the tool's output."""
    commands, lines, output = jvm().stdin, jvm().stdout, ""
    assert commands and lines
    with run.broker.topic(f"retention.bytes={128 << 20}") as topic:
        words = [tool, "--bootstrap-server", run.broker.address, "--topic", topic, *flags]
        print(*words, sep="\t", file=commands, flush=True)
        while (line := lines.readline()) not in ("done\n", ""):
            output += line
    if not line or not (found := re.findall(pattern, output)):
        raise Failure(f"{tool} failed:\n{output}")
    return float(found[-1])


def repeated(trial: Trial) -> Trial:
    """Repeats a trial of fixed length for the seconds of the run, and returns the last result."""

    def repeating(run: Run) -> Result:
        end, result = time.monotonic() + run.seconds, trial(run)
        while time.monotonic() < end:
            result = trial(run)
        return result

    return repeating


def payload(run: Run) -> Path:
    """With `--record-size` the tool spends most of its time on random bytes."""
    path = run.broker.directory / "payload"
    path.write_text("v" * 1024)
    return path


def producer_performance(records: int, *properties: str) -> Trial:
    """The rate is that of the second half. The broker's CPU time is that of the whole."""

    def trial(run: Run) -> Result:
        before = run.broker.cpu_seconds()
        flags = [f"--num-records={records}", f"--warmup-records={records // 2}", "--throughput=-1"]
        flags += [f"--payload-file={payload(run)}", "--command-property", "acks=all", *properties]
        rate = run_tool(run, "ProducerPerformance", flags, r"([\d.]+) records/sec")
        return {"rate": rate, "per_cpu_second": records / (run.broker.cpu_seconds() - before)}

    return repeated(trial)


@repeated
def end_to_end_latency(run: Run) -> Result:
    flags = ["--num-records=30000", "--producer-acks=all", "--record-size=1024"]
    return {"mean_us": 1e3 * run_tool(run, "EndToEndLatency", flags, r"Avg latency: ([\d.]+) ms")}
