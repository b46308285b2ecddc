"""A running client program, and the line protocol that all of them speak.

A program takes the bootstrap servers as its last argument, and first prints its library's version. It runs any
number of named producers and members at once, and exits when its input ends. It decides nothing.

Commands, on standard input:
    produce NAME topic=T from=N to=M    write the values N to M - 1, value n under the key "key-(n mod 50)"
    produce NAME topic=T from=N batch=B write B values at a time, with short pauses, until told to leave
    join NAME group=G topic=T heartbeat=MS session=MS
                                        be a member; some clients also take protocol=consumer, assignor=A,
                                        instance=I, recovery=STRATEGY, and pattern=P in place of the topic; with
                                        failover=yes, errors that its library leaves to it are retried; those that
                                        have `copy` also take isolation=LEVEL
    leave NAME                          close that member or producer
    copy NAME id=I timeout=MS into=U batch=B
                                        be the producer of transactional id I; the other options are those of join
    step NAME LABEL                     in a new transaction, read B records, and write each to U as VALUE@LABEL
    step NAME commit|abort              end it, with the group's offsets; after an abort, go back to the last commit
    step NAME stop

Events, on standard output, with a partition written as TOPIC:NUMBER:
    NAME assigned PARTITION...          in addition to those that it has
    NAME revoked PARTITION...
    NAME record PARTITION OFFSET KEY VALUE
    NAME committed PARTITION OFFSET     after the broker's answer
    NAME acknowledged N                 every value below N
    NAME closing                        it reads no more
    NAME ready                          a copier has its producer id
    NAME open                           its writes are acknowledged
    NAME did-commit|did-abort|fenced    one that is fenced stops
    NAME done
    NAME failed REASON

The members of a group share one output. One reports a revocation before it tells the broker, and an assignment
after it heard from the broker, so an overlap of two owners in the output is a real one.
"""

import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from checks import require
from clients import Client

Listener = Callable[[str, str, list[str]], None]


class Program:
    def __init__(self, client: Client, bootstrap: str, folder: Path) -> None:
        self.client = client
        self.version = "?"
        self.listeners: dict[str, Listener] = {}
        self.writing = threading.Lock()
        self.transcript = folder / f"{client.name}.events"
        with (folder / f"{client.name}.log").open("w") as log:
            self.process = subprocess.Popen(
                [*client.command, bootstrap],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        threading.Thread(target=self.read_events, daemon=True).start()

    def read_events(self) -> None:
        assert self.process.stdout
        self.version = self.process.stdout.readline().strip()
        with self.transcript.open("w", buffering=1) as transcript:
            for line in self.process.stdout:
                transcript.write(line)
                name, event, *words = line.split()
                self.listeners[name](name, event, words)

    def start(self, command: str, name: str, options: Mapping[str, object], listener: Listener) -> None:
        self.listeners[name] = listener
        self.send(" ".join([command, name, *(f"{key}={value}" for key, value in options.items())]))

    def send(self, line: str) -> None:
        assert self.process.stdin
        self.require_running()
        with self.writing:
            print(line, file=self.process.stdin, flush=True)

    def require_running(self) -> None:
        require(self.process.poll() is None, f"the client exited with status {self.process.returncode}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
