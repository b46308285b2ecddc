"""The clients of the matrix, and how to get and start their programs."""

import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from launcher import ROOT

SOURCES = Path(__file__).resolve().parent.parent
BUILT = ROOT / "target" / "clients"


@dataclass(frozen=True)
class Client:
    name: str
    make_target: str
    command: list[str]
    # Each mode is a set of options under which the client runs its scenarios.
    modes: dict[str, dict[str, str]] = field(default_factory=lambda: {"classic": {}})
    # A client that names assignors runs every scenario, and the others only the basic one.
    classic_assignors: tuple[str, ...] = ()
    # Those from which a live group can move to the consumer protocol.
    migrating_assignors: tuple[str, ...] = ()
    # Otherwise a retry may write a batch twice.
    is_idempotent: bool = True
    # Otherwise its library does not say whether a commit has failed.
    confirms_commits: bool = True
    # Otherwise a member that loses its coordinator may join anew, and the group evicts whoever is late.
    keeps_member_id: bool = True
    # Its program has the command `copy`.
    has_transactions: bool = False


def java(jars: str) -> list[str]:
    home = os.environ.get("JAVA_HOME")
    return [
        f"{home}/bin/java" if home else "java",
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        # The JVM's own warnings would go to standard output.
        "-Xlog:disable",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        f"--class-path={BUILT}/java/classes:{BUILT}/java/{jars}/*",
        "JavaClient",
    ]


def python(script: str) -> list[str]:
    return [str(BUILT / "python" / "bin" / "python"), "-B", str(SOURCES / "python" / script)]


def go(library: str) -> list[str]:
    return [str(BUILT / "go" / "client"), library]


NODE = ["env", f"NODE_PATH={BUILT}/node/node_modules", "node", str(SOURCES / "node" / "client.js")]
BOTH_PROTOCOLS = {"classic": {}, "consumer": {"protocol": "consumer"}}
ASSIGNORS = ("range", "roundrobin", "cooperative-sticky")

CLIENTS = [
    Client(
        "java",
        "java",
        java("current"),
        BOTH_PROTOCOLS,
        (*ASSIGNORS, "sticky"),
        ("range", "cooperative-sticky"),
        has_transactions=True,
    ),
    Client(
        "java-3", "java", java("previous"), classic_assignors=(*ASSIGNORS, "sticky"), has_transactions=True
    ),
    # Its sticky assignor puts data of its own into assignments, and Kafka converts no group that has such data.
    Client(
        "librdkafka",
        "python",
        python("librdkafka_client.py"),
        BOTH_PROTOCOLS,
        ASSIGNORS,
        ("range",),
        has_transactions=True,
    ),
    Client("franz-go", "go", go("franz-go"), BOTH_PROTOCOLS, has_transactions=True),
    Client(
        "sarama",
        "go",
        go("sarama"),
        {"classic": {}, "classic-newest": {"version": "newest"}},
        confirms_commits=False,
    ),
    Client("kafka-go", "go", go("kafka-go"), is_idempotent=False, keeps_member_id=False),
    Client("kafka-python", "python", python("kafka_python_client.py")),
    Client("aiokafka", "python", python("aiokafka_client.py")),
    Client("kafkajs", "node", NODE, is_idempotent=False, keeps_member_id=False),
]


def build(clients: Iterable[Client]) -> None:
    targets = sorted({client.make_target for client in clients})
    subprocess.run(["make", "--silent", "--jobs=3", "-C", SOURCES, *targets], check=True)
