#!/usr/bin/env python3
"""Starts spool, or Apache Kafka in its place, for every test, script and benchmark in Python or shell.

SPOOL_TEST_IO=threads or uring sets `spool.io`, unless the caller sets it or the binary is older than that setting.
Python uses `Server`. Shell scripts run this file.
"""

import argparse
import functools
import mmap
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KAFKA_SCRIPT = ROOT / "scripts" / "kafka.sh"
# Only a failure ever waits this long, so it can be generous.
PATIENCE_SECONDS = 90


class Failure(Exception):
    """A broker or a client did something wrong. It ends a script with a message and no traceback."""


def run_main(main: Callable[[], None]) -> None:
    # Like Ctrl-C, this unwinds through the code that stops the brokers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except Failure as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def skip(what: str, reason: str) -> None:
    """Says that a check is left out, also in the file that SPOOL_TEST_SKIPPED names for `.ci/run`."""
    print(f"skipped {what}: {reason}")
    if path := os.environ.get("SPOOL_TEST_SKIPPED"):
        with open(path, "a") as skipped:
            print(f"{what} ({' '.join(reason.split())})", file=skipped)


def free_ports(count: int) -> list[int]:
    """In a row, and below the kernel's ephemeral range, so that no outgoing connection takes one during a restart."""
    for first in random.sample(range(15000, 25000), 1000):
        ports = list(range(first, first + count))
        with suppress(OSError), ExitStack() as held:
            for port in ports:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return ports
    raise Failure(f"found no {count} free ports in a row")


@functools.cache
def back_end(spool: Path) -> tuple[str, ...]:
    """The setting that SPOOL_TEST_IO asks for, if this binary knows it."""
    name = os.environ.get("SPOOL_TEST_IO")
    if not name:
        return ()
    # Builds with and without the setting have the same version, so look for its name.
    with (
        open(shutil.which(spool) or spool, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary,
    ):
        return (f"spool.io={name}",) if binary.find(b"spool.io") >= 0 else ()


@dataclass(eq=False)
class Server:
    """One node, which may be started again on the same data. Changes to its fields hold from its next start."""

    name: str
    # None for Apache Kafka.
    spool: Path | None
    # Standard output and standard error of every start.
    log: Path
    properties: Path | None = None
    # Each as KEY=VALUE.
    overrides: Sequence[str] = ()
    working_directory: Path | None = None
    # A command that ends by executing its arguments, such as nsenter or prlimit.
    wrapper: Sequence[str] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # Runs in the child before exec, so it is only for a script with one thread.
    confine: Callable[[], None] | None = None
    # None while it is meant to be down.
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    # The Unix time of the last start, and the length of the log then.
    started: float = field(default=0, init=False)
    log_start: int = field(default=0, init=False)

    def __str__(self) -> str:
        return self.name

    def command(self) -> list[str]:
        settings = list(self.overrides)
        if self.spool:
            in_file = self.properties.read_text(errors="replace").splitlines() if self.properties else []
            if not any(setting.startswith("spool.io=") for setting in [*in_file, *settings]):
                settings += back_end(self.spool)
        program = [self.spool, "serve"] if self.spool else [KAFKA_SCRIPT, "server"]
        words = [*self.wrapper, *program, *([self.properties] if self.properties else [])]
        return [*map(str, words), *(word for setting in settings for word in ("--override", setting))]

    def environment(self) -> dict[str, str]:
        inherited = dict(os.environ)
        if self.spool:
            # spool would take these for settings.
            inherited = {
                name: value
                for name, value in inherited.items()
                if name != "CLUSTER_ID" and not name.startswith("KAFKA_")
            }
        return inherited | self.variables

    def format(self) -> None:
        """Kafka needs this before its first start, and spool does not."""
        if not self.spool:
            command = [str(KAFKA_SCRIPT), "format", str(self.properties)]
            done = subprocess.run(
                command, cwd=self.working_directory, capture_output=True, text=True, check=False
            )
            if done.returncode != 0:
                raise Failure(f"cannot format the directories of {self}:\n{done.stdout}{done.stderr}")

    def start(self) -> None:
        """Does not wait for it."""
        assert not self.process, f"{self} is running"
        command, environment = self.command(), self.environment()
        with self.log.open("ab") as log:
            self.started, self.log_start = time.time(), log.tell()
            self.process = subprocess.Popen(
                command,
                cwd=self.working_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=self.confine,  # noqa: PLW1509 - see the field
            )

    def require_running(self) -> subprocess.Popen[bytes]:
        assert self.process, f"{self} is down"
        status = self.process.poll()
        if status is not None:
            raise Failure(f"{self} exited by itself with status {status}; its log ends:\n{self.log_tail()}")
        return self.process

    @property
    def pid(self) -> int:
        return self.require_running().pid

    def output(self) -> str:
        """Since the last start."""
        return self.log.read_bytes()[self.log_start :].decode(errors="replace")

    def log_tail(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])

    def is_ready(self) -> bool:
        """Only spool says so."""
        return "ready" in self.output().splitlines()

    def wait_until_ready(self) -> str:
        """Returns the address of spool's first listener."""
        self._wait_until("is ready", self.is_ready, PATIENCE_SECONDS)
        return next(
            line.split()[2] for line in self.output().splitlines() if line.startswith("listening on ")
        )

    def wait_until_listening(self, port: int, seconds: float = PATIENCE_SECONDS) -> None:
        def is_listening() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self._wait_until("listens", is_listening, seconds)

    def _wait_until(self, what: str, holds: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not holds():
            self.require_running()
            if time.monotonic() > deadline:
                raise Failure(f"gave up waiting until {self} {what}; its log ends:\n{self.log_tail()}")
            # Short, since the benchmarks time a start.
            time.sleep(0.002)

    def signal(self, which: signal.Signals) -> None:
        self.require_running().send_signal(which)

    def reap(self, seconds: float = PATIENCE_SECONDS) -> int:
        """Waits until it exits, and returns its status."""
        assert self.process, f"{self} is down"
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise Failure(f"{self} still runs after {seconds} s; its log ends:\n{self.log_tail()}") from None
        self.process = None
        return status

    @property
    def clean_status(self) -> int:
        """With which it exits on SIGTERM. Java's names the signal."""
        return 0 if self.spool else 128 + signal.SIGTERM

    def stop(self) -> None:
        """With SIGTERM, which must end it cleanly."""
        self.signal(signal.SIGTERM)
        if (status := self.reap()) != self.clean_status:
            raise Failure(f"{self} exited with status {status} on SIGTERM; its log ends:\n{self.log_tail()}")

    def kill(self) -> None:
        """With SIGKILL, unless it is down."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("serve", help="become the broker, which so has this process id").add_argument
    add("properties", nargs="?", type=Path, help="Kafka needs it, and its directories must be new")
    add("--broker", required=True, metavar="BINARY|--kafka")
    add("--override", action="append", default=[], metavar="KEY=VALUE")
    add("--wrapper", type=shlex.split, default=[], metavar="COMMAND", help="such as prlimit and its flags")
    commands.add_parser("ports", help="print free ports in a row").add_argument("count", type=int)
    add = commands.add_parser(
        "back-end", help="print the setting that `serve` would add, if any"
    ).add_argument
    add("spool", type=Path)
    args = parser.parse_args()
    if args.command == "ports":
        print(*free_ports(args.count))
    elif args.command == "back-end":
        print(*back_end(args.spool))
    else:
        spool = (
            None if args.broker == "--kafka" else Path(shutil.which(args.broker) or args.broker).absolute()
        )
        server = Server(
            "the broker", spool, Path(os.devnull), args.properties, args.override, wrapper=args.wrapper
        )
        server.format()
        # Python ignores these, and the broker would inherit that.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        command = server.command()
        os.execvpe(command[0], command, server.environment())


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
