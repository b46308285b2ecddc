"""The client programs of `programs/`, and the tasks that run in them.

They speak the line protocol of ../clients/matrix/program.py, with commands of their own:
    produce NAME topic=T partitions=N rate=R keys=K codec=C timeout=MS [unique=U]
                        write R records a second, idempotently and with acks=all, and retry for ever
    join NAME group=G topics=T,U timeout=MS [isolation=LEVEL]
                        be a member that commits what it reads
    read NAME topic=T partitions=N timeout=MS
                        read what is committed, from the start to the end; librdkafka only
    transform NAME group=G topic=T output=T latest=T partitions=N keys=K lifetime=MS timeout=MS
                        be a member that copies what it reads, in transactions that time out after `lifetime`
    abandon NAME group=G output=T latest=T partitions=N keys=K timeout=MS
                        now and then open a transaction under a new id, and vanish; librdkafka only
    write NAME topic=T keys=K,L [tombstones=yes] timeout=MS
                        write a record under each key to partition 0; librdkafka only
    abort NAME topic=T key=K lifetime=MS timeout=MS
                        write a record in a transaction, say `open`, and abort when told to leave; librdkafka only
    create NAME records=N timeout=MS
                        keep writing N records in small, pipelined batches to a topic NAME-COUNT that does not exist
                        yet, and say `began TOPIC`, `filled TOPIC` and, once it may be deleted, `released TOPIC`;
                        librdkafka only
    leave NAME          finish what is in flight, and end

Record n of a producer goes to partition n mod N, under the key (n div N) mod K, and its value starts with
"NAME n ". With `unique`, each Uth has a key of its own. A tombstone is read as record -1.
`timeout` is for one request. The events, beside `done` and `failed REASON`:
    NAME acked PARTITION OFFSET KEY PRODUCER NUMBER WAITED_MS
    NAME record PARTITION OFFSET KEY PRODUCER NUMBER
    NAME committed PARTITION OFFSET
    NAME start PARTITION OFFSET
    NAME damaged PARTITION              a member has met a bad batch, and joins anew

A transformer writes to the `destinations` of atomicity.py, and calls each transaction NAME/COUNT/PLAN. The plan is
`commit`, `abort`, `abandon`, or `zombie`: to try to commit after a successor has taken the transactional id. That
name starts each value, and is the metadata of each offset. Its events:
    NAME open TRANSACTION NUMBER...     before it writes these records of the input
    NAME committing TRANSACTION         before it asks
    NAME committed TRANSACTION
    NAME aborted TRANSACTION
    NAME error TRANSACTION ERROR        one after which it goes on, by an abort or as its own successor
"""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from checks import require
from clients import BUILT, Client, build
from launcher import ROOT
from program import Program

from .network import run

SOURCES = Path(__file__).resolve().parent / "programs"
CLASSES = ROOT / "target" / "chaos" / "classes"
JARS = f"{BUILT}/java/current/*"
JAVA_BIN = f"{os.environ['JAVA_HOME']}/bin/" if "JAVA_HOME" in os.environ else ""
JAVA_OPTIONS = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Xlog:disable",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
]
JAVA = Client("java", "java", [f"{JAVA_BIN}java", *JAVA_OPTIONS, "-cp", f"{CLASSES}:{JARS}", "ChaosClient"])
LIBRDKAFKA = Client(
    "librdkafka", "python", [f"{BUILT}/python/bin/python", "-B", f"{SOURCES}/chaos_client.py"]
)


def prepare(*clients: Client) -> None:
    """This may download, so it comes before the private network."""
    build(clients)
    sources, built = list(SOURCES.glob("*.java")), CLASSES / "ChaosClient.class"
    changed = max(source.stat().st_mtime for source in sources)
    if JAVA in clients and (not built.exists() or built.stat().st_mtime < changed):
        print("compiling the Java client", file=sys.stderr)
        run(
            f"{JAVA_BIN}javac",
            "--release=17",
            "-Xlint",
            "-Werror",
            "-cp",
            JARS,
            "-d",
            str(CLASSES),
            *map(str, sources),
        )


def damage_met(program: Program) -> set[str]:
    """The partitions in which any of its members has met a bad batch."""
    with program.transcript.open() as events:
        return {line.split()[2] for line in events if line.split(" ", 2)[1:2] == ["damaged"]}


class Task:
    """A producer, a member or a reader. `listener` gets its events on the program's thread."""

    def __init__(
        self,
        program: Program,
        command: str,
        name: str,
        options: Mapping[str, object],
        listener: Callable[[str, list[str]], None],
    ) -> None:
        self.program = program
        self.name = name
        self.listener = listener
        self.is_done = False
        self.failure: str | None = None
        program.start(command, name, options, self.hear)

    def hear(self, _name: str, event: str, words: list[str]) -> None:
        if event == "done":
            self.is_done = True
        elif event == "failed":
            self.failure = " ".join(words)
        elif event != "damaged":
            self.listener(event, words)

    def require_well(self) -> None:
        self.program.require_running()
        require(self.failure is None, f"{self.name} failed: {self.failure}")

    def leave(self) -> None:
        self.program.send(f"leave {self.name}")

    def unfinished(self) -> str | None:
        self.require_well()
        return None if self.is_done else f"{self.name} has not finished"
