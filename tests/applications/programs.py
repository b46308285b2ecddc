"""The applications: how each is started and fed, and what it must write for a line of input."""

import json
import os
import random
import shutil
import subprocess
import urllib.request
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks import require
from launcher import ROOT

from .cluster import OUTPUT, Cluster

BUILT = ROOT / "target" / "applications"
JAVA = [
    f"{os.environ['JAVA_HOME']}/bin/java" if "JAVA_HOME" in os.environ else "java",
    "-Xmx512m",
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
]
# A killed member holds up its group for this long.
SESSION_MS = 10_000


@dataclass(frozen=True)
class Setting:
    cluster: Cluster
    folder: Path
    # For the application's own listeners.
    ports: list[int]
    exactly_once: bool


class Application(ABC):
    """One Java process, which takes a file of settings and writes to the output topic."""

    make_target: str
    main_class: str
    # Whether a restart must commit some of what the killed process left open.
    resumes_transactions = False

    def __init__(self, setting: Setting) -> None:
        self.cluster = setting.cluster
        self.folder = setting.folder
        self.ports = setting.ports
        self.exactly_once = setting.exactly_once
        self.starts = 0
        self.process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def prepare(self) -> Mapping[str, object]:
        """Returns the settings for the next start."""

    def feed(self, number: int) -> list[str]:
        """Gives it one more line, and returns the records that are due for that."""
        line = f"line {number}"
        self.cluster.send(number, line)
        return [line]

    def unready(self) -> str | None:
        return None

    def why_not_to_kill(self) -> str | None:
        """Why it should not be killed yet, other than for lack of an open transaction."""
        return None

    def unfinished(self) -> str | None:
        """What it has yet to do, beyond writing the output."""
        return None

    def remarks(self) -> list[str]:
        return []

    def start(self) -> None:
        self.starts += 1
        settings = self.folder / "application.properties"
        settings.write_text("".join(f"{key}={value}\n" for key, value in self.prepare().items()))
        # A killed JVM leaves the native libraries that it unpacked.
        scratch = self.folder / "tmp"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        built = BUILT / self.make_target
        options = [f"-Djava.io.tmpdir={scratch}", f"--class-path={built}:{built}/jars/*"]
        with (self.folder / f"application-{self.starts}.log").open("wb") as log:
            command = [*JAVA, *options, self.main_class, str(settings)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def require_running(self) -> None:
        status = self.process.poll() if self.process else None
        require(
            status is None, f"the application exited with status {status}; see application-{self.starts}.log"
        )


class Streams(Application):
    make_target = "streams"
    main_class = "WordCount"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.totals: Counter[str] = Counter()

    def prepare(self) -> Mapping[str, object]:
        state = self.folder / "state"
        # With its folder it keeps its transactional ids, and fences the killed process. Without, it has new ones, and
        # the coordinator has to time the old transactions out.
        if self.starts % 2:
            shutil.rmtree(state, ignore_errors=True)
        return {
            "bootstrap.servers": self.cluster.bootstrap,
            "application.id": "word-count",
            "processing.guarantee": "exactly_once_v2" if self.exactly_once else "at_least_once",
            "state.dir": state,
            "num.stream.threads": 2,
            "commit.interval.ms": 500,
            "repartition.purge.interval.ms": 5000,
            # Without a cache every step of every count is written, so no two errors can cancel out.
            "statestore.cache.max.bytes": 0,
            "consumer.session.timeout.ms": SESSION_MS,
        }

    def feed(self, number: int) -> list[str]:
        words = [f"word{each}" for each in random.Random(number).choices(range(100), k=4)]
        self.cluster.send(number, " ".join(words))
        due = []
        for word in words:
            self.totals[word] += 1
            due.append(f"{word} {self.totals[word]}")
        return due

    def remarks(self) -> list[str]:
        return [f"the totals of {len(self.totals)} words are exact"]


class Connect(Application):
    make_target = "connect"
    main_class = "org.apache.kafka.connect.cli.ConnectDistributed"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.source, self.sink = self.folder / "source.txt", self.folder / "sink.txt"
        self.source.touch()
        self.sink.touch()
        self.url = f"http://127.0.0.1:{self.ports[0]}"
        self.http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        source = {"connector.class": "FileStreamSource", "file": str(self.source), "topic": OUTPUT}
        if self.exactly_once:
            # By default a transaction lasts for one poll, which a kill would seldom hit.
            source |= {
                "exactly.once.support": "required",
                "transaction.boundary": "interval",
                "transaction.boundary.interval.ms": "2000",
            }
        sink = {"connector.class": "FileStreamSink", "file": str(self.sink), "topics": OUTPUT}
        # Each is created once. A restarted worker has to find them in its topic of settings.
        self.uncreated = {"source": source, "sink": sink}

    def prepare(self) -> Mapping[str, object]:
        return {
            "bootstrap.servers": self.cluster.bootstrap,
            "group.id": "workers",
            "listeners": self.url,
            "exactly.once.source.support": "enabled" if self.exactly_once else "disabled",
            "config.storage.topic": "connect-configs",
            "offset.storage.topic": "connect-offsets",
            "status.storage.topic": "connect-status",
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "plugin.discovery": "service_load",
            "offset.flush.interval.ms": 2000,
            "scheduled.rebalance.max.delay.ms": 0,
            "session.timeout.ms": SESSION_MS,
            "consumer.session.timeout.ms": SESSION_MS,
            "consumer.isolation.level": "read_committed",
        }

    def ask(self, method: str, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}, method=method
        )
        with self.http.open(request, timeout=60) as reply:
            return json.load(reply)

    def feed(self, number: int) -> list[str]:
        line = f"line {number}"
        with self.source.open("a") as file:
            print(line, file=file)
        return [line]

    def unready(self) -> str | None:
        for name in list(self.uncreated):
            self.ask("PUT", f"/connectors/{name}/config", self.uncreated[name])
            del self.uncreated[name]
        for name in ("source", "sink"):
            tasks = self.ask("GET", f"/connectors/{name}/status")["tasks"]
            require(all(task["state"] != "FAILED" for task in tasks), f"the {name} has failed: {tasks}")
            if [task["state"] for task in tasks] != ["RUNNING"]:
                return f"the tasks of the {name} are {tasks}"
        return None

    def unfinished(self) -> str | None:
        given, written = (set(file.read_text().splitlines()) for file in (self.source, self.sink))
        if written == given:
            return self.unready()
        return (
            f"the sink's file lacks {len(given - written)} lines, and has {len(written - given)} strange ones"
        )

    def remarks(self) -> list[str]:
        lines = self.sink.read_text().splitlines()
        return [f"the sink's file has every line, with {len(lines) - len(set(lines))} repeats"]


class Flink(Application):
    make_target = "flink"
    main_class = "CopyJob"
    resumes_transactions = True
    naming = "INCREMENTING"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.checkpoints = self.folder / "checkpoints"
        self.awaited_after: Path | None = None

    def newest_checkpoint(self) -> Path | None:
        complete = (file.parent for file in self.checkpoints.glob("*/chk-*/_metadata"))
        return max(complete, key=lambda folder: int(folder.name.removeprefix("chk-")), default=None)

    def prepare(self) -> Mapping[str, object]:
        self.awaited_after = None
        settings: dict[str, object] = {
            "job.servers": self.cluster.bootstrap,
            "job.guarantee": "EXACTLY_ONCE" if self.exactly_once else "AT_LEAST_ONCE",
            "job.naming": self.naming,
            "parallelism.default": 2,
            "execution.checkpointing.interval": "3s",
            "execution.checkpointing.dir": self.checkpoints.as_uri(),
            "execution.checkpointing.externalized-checkpoint-retention": "RETAIN_ON_CANCELLATION",
            # An error that fails the job has to fail the check.
            "restart-strategy.type": "none",
            "jobmanager.bind-host": "127.0.0.1",
            "taskmanager.bind-host": "127.0.0.1",
            "rest.bind-address": "127.0.0.1",
            "rest.address": "127.0.0.1",
            "rest.bind-port": self.ports[0],
            "blob.server.port": self.ports[1],
        }
        if self.starts > 1:
            checkpoint = self.newest_checkpoint()
            assert checkpoint, "no kill comes before the first checkpoint"
            settings["execution.state-recovery.path"] = checkpoint.as_uri()
        return settings

    def why_not_to_kill(self) -> str | None:
        """Every other kill follows a checkpoint at once, before the sink can commit what belongs to it."""
        newest = self.newest_checkpoint()
        self.awaited_after = self.awaited_after or newest
        if not newest or (self.starts % 2 and newest == self.awaited_after):
            return "no new checkpoint is complete"
        return None


class PoolingFlink(Flink):
    """Uses its transactional ids again, and asks the brokers which of them it has left open."""

    naming = "POOLING"


APPLICATIONS: dict[str, type[Application]] = {
    "streams": Streams,
    "connect": Connect,
    "flink": Flink,
    "flink-pooling": PoolingFlink,
}
