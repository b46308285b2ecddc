#!/usr/bin/env python3
"""Proves that tuning/seccomp.json, and the filter of tuning/spool.service, allow all that spool calls.

Three nodes take writes, reads, compaction, deletion and a kill under both filters, loaded by libseccomp so that
any other system call ends the process. They do so on io_uring, and again where its calls fail with EPERM, as under
Docker's default profile, so that they fall back to threads.
"""

import argparse
import contextlib
import ctypes
import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from launcher import PATIENCE_SECONDS, ROOT, Failure, Server, free_ports, skip

TUNING = ROOT / "tuning"
ALLOW, ERRNO, KILL = 0x7FFF0000, 0x00050000, 0x80000000
COMPARISONS = {"SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}
# An older libseccomp lacks these names. Their numbers are the same on every architecture.
NEW_CALLS = {"cachestat": 451}
IO_URING = ["io_uring_setup", "io_uring_enter", "io_uring_register"]

Rule = dict[str, Any]
# The action for all other calls, and the rules.
Filter = tuple[int, list[Rule]]


class Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("op", ctypes.c_int),
        ("a", ctypes.c_uint64),
        ("b", ctypes.c_uint64),
    )


def load(default: int, rules: list[Rule]) -> None:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint32(default)))
    for rule in rules:
        action = ALLOW if rule["action"] == "SCMP_ACT_ALLOW" else ERRNO | rule["errnoRet"]
        tests = [
            Comparison(test["index"], COMPARISONS[test["op"]], test["value"], test.get("valueTwo", 0))
            for test in rule.get("args", [])
        ]
        for name in rule["names"]:
            number = NEW_CALLS.get(name) or library.seccomp_syscall_resolve_name(name.encode())
            if number >= 0 and action != default:
                array = (Comparison * len(tests))(*tests)
                if library.seccomp_rule_add_array(
                    context, ctypes.c_uint32(action), number, len(tests), array
                ):
                    raise OSError(f"libseccomp refuses the rule for {name}")
    if library.seccomp_load(context):
        raise OSError("the kernel refuses the filter")


def expand(name: str) -> set[str]:
    if not name.startswith("@"):
        return {name}
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True)
    members = (line.strip() for line in listing.splitlines()[1:])
    return {call for member in members if member and not member.startswith("#") for call in expand(member)}


def unit_rules() -> list[Rule]:
    allowed: set[str] = set()
    for line in (TUNING / "spool.service").read_text().splitlines():
        key, _, value = line.partition("=")
        if key == "SystemCallFilter":
            calls = {call for name in value.lstrip("~").split() for call in expand(name)}
            allowed = allowed - calls if value.startswith("~") else allowed | calls
    return [{"action": "SCMP_ACT_ALLOW", "names": sorted(allowed)}]


class Node(Server):
    def __init__(self, spool: Path, home: Path, filters: list[Filter], settings: list[str]) -> None:
        def confine() -> None:
            for default, rules in filters:
                load(default, rules)

        super().__init__(f"node {home.name}", spool, home / "log", None, settings, home, confine=confine)
        home.mkdir()
        self.start()

    def require(self, status: int | None) -> None:
        """That it runs, or else that it exits with this status."""
        assert self.process
        found = self.process.poll() if status is None else self.reap()
        if found == -signal.SIGSYS:
            raise Failure(f"{self} made a call that a filter lacks; `strace -f` on this shows which")
        if found != status:
            raise Failure(f"{self} has the exit status {found}:\n{self.output()}")


def exercise(
    spool: Path, work: Path, filters: list[Filter], back_end: str, stack: contextlib.ExitStack
) -> None:
    ports, nodes = free_ports(9), []
    voters = ",".join(f"{node}@localhost:{ports[3 + node]}" for node in range(3))
    for node, (fetch, append) in enumerate([("auto", "uring"), ("mmap", "pwrite"), ("sendfile", "uring")]):
        settings = f"""node.id={node} controller.quorum.voters={voters} controller.listener.names=CONTROLLER
            listeners=PLAINTEXT://localhost:{ports[node]},CONTROLLER://localhost:{ports[3 + node]}
            spool.metrics.listener=127.0.0.1:{ports[6 + node]} spool.cores=2 spool.fetch.path={fetch}
            spool.append.path={append} default.replication.factor=3 offsets.topic.num.partitions=1
            group.initial.rebalance.delay.ms=0 log.cleaner.backoff.ms=50 log.segment.delete.delay.ms=0
            log.retention.check.interval.ms=50 log.flush.interval.messages=1 spool.io=auto"""
        nodes.append(Node(spool, work / str(node), filters, settings.split()))
        stack.callback(nodes[-1].kill)

    def wait(what: str, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            for node in nodes:
                node.require(None)
            if time.monotonic() > deadline:
                sys.exit(f"error: gave up waiting until {what}")
            time.sleep(0.02)

    def client(words: str, lines: str = "") -> str:
        command = [str(spool), *words.split(), f"--bootstrap-server=localhost:{ports[0]}"]
        try:
            return subprocess.check_output(command, input=lines, text=True, timeout=PATIENCE_SECONDS)
        finally:
            for node in nodes:
                node.require(None)

    def await_all() -> None:
        wait("the nodes are ready", lambda: all(node.is_ready() for node in nodes))

    await_all()
    if not all(f"file I/O: {back_end}" in node.output() for node in nodes):
        sys.exit(f"error: the nodes do not run on {back_end}:\n{nodes[0].output()}")
    records = [f"{number:05}{'x' * 2000}" for number in range(3000)]
    client("topics create plain --partitions 3")
    client("topics create compacted --config cleanup.policy=compact --config segment.ms=1")
    client("produce plain", "\n".join(records))
    first = work / "0/spool-data/compacted-0" / f"{0:020}.log"
    client("produce compacted --key-separator :", "key:superseded")

    def is_compacted() -> bool:
        client("produce compacted --key-separator :", "key:later")
        with contextlib.suppress(FileNotFoundError):
            return b"superseded" not in first.read_bytes()
        return True

    wait("the log is compacted", is_compacted)
    client("topics delete compacted")
    nodes[1].kill()
    nodes[1].start()
    await_all()
    for segment in work.glob("*/spool-data/plain-*/*.log"):
        with segment.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    read = client(f"consume plain --from-beginning --group g --max-messages {len(records)}")
    if sorted(read.splitlines()) != records:
        sys.exit("error: other records were read than written")
    with socket.create_connection(("127.0.0.1", ports[6]), PATIENCE_SECONDS) as scrape:
        scrape.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        if b"spool_" not in scrape.makefile("rb").read():
            sys.exit("error: there are no metrics")
    for last in nodes:
        last.require(None)
        last.signal(signal.SIGTERM)
    for last in nodes:
        last.require(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spool", type=Path, help="the binary")
    spool = parser.parse_args().spool.resolve()
    rules = json.loads((TUNING / "seccomp.json").read_text())["syscalls"]
    filters = {"seccomp.json": (KILL, rules)}
    if shutil.which("systemd-analyze"):
        filters["spool.service"] = (KILL, unit_rules())
    else:
        skip("the filter of spool.service", "systemd-analyze is not installed")
    refusal: Filter = (ALLOW, [{"action": "SCMP_ACT_ERRNO", "errnoRet": errno.EPERM, "names": IO_URING}])
    for back_end, more in [("io_uring", []), ("threads", [refusal])]:
        with tempfile.TemporaryDirectory(prefix="spool-seccomp-") as work, contextlib.ExitStack() as stack:
            exercise(spool, Path(work), [*more, *filters.values()], back_end, stack)
        print(f"ok: three nodes on {back_end} made no call outside {' or '.join(filters)}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
