"""Requests to one named broker, on the wire, since a client library picks its broker and caches answers."""

import socket
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from wire import Reader, Refusal, array, string, varint

CLIENT_PORT, CONTROLLER_PORT, METRICS_PORT = 9092, 9093, 9094
FETCH, LIST_OFFSETS, METADATA, OFFSET_FETCH, FIND_COORDINATOR = 1, 2, 3, 9, 10
CREATE_TOPICS, DELETE_TOPICS, DELETE_RECORDS = 19, 20, 21
ALTER_PARTITION_REASSIGNMENTS, DESCRIBE_QUORUM, LIST_TRANSACTIONS = 45, 55, 66
UNKNOWN_TOPIC_OR_PARTITION = 3
# The errors of a request to a broker that is down, cut off or not ready.
UNANSWERED = (OSError, Refusal)


@dataclass(frozen=True)
class Placement:
    leader: int
    leader_epoch: int
    replicas: tuple[int, ...]
    isr: frozenset[int]


@dataclass(frozen=True)
class View:
    brokers: frozenset[int]
    # By TOPIC:NUMBER.
    partitions: dict[str, Placement]


@dataclass(frozen=True)
class Quorum:
    leader: int
    epoch: int
    # The log end offset of each.
    voters: dict[int, int]
    observers: dict[int, int]


def request(key: int, version: int, body: bytes, flexible: bool = False) -> bytes:
    frame = struct.pack(">hhi", key, version, 0) + string("chaos") + (b"\0" if flexible else b"") + body
    return struct.pack(">i", len(frame)) + frame


def read_reply(replies: BinaryIO, complaint: str, flexible: bool = False) -> Reader:
    size = int.from_bytes(replies.read(4), "big")
    data = replies.read(size)
    if not data or len(data) < size:
        raise ConnectionError(complaint)
    reply = Reader(data[4:], flexible)
    reply.skip_tags()
    return reply


def call(
    address: str, key: int, version: int, body: bytes, flexible: bool = False, wait: float = 2
) -> Reader:
    with socket.create_connection((address, CLIENT_PORT), wait) as connection:
        connection.sendall(request(key, version, body, flexible))
        with connection.makefile("rb") as replies:
            return read_reply(replies, f"{address} hung up on request {key}", flexible)


def int32(number: int) -> bytes:
    return struct.pack(">i", number)


def view(address: str, create: str | None = None) -> View:
    """The metadata of all topics, or only of one that the broker makes if it is missing."""
    reply = call(address, METADATA, 7, array(string(create)) + b"\1" if create else int32(-1) + b"\0")
    reply.integer(4)
    brokers = reply.array(lambda: (reply.integer(4), reply.string(), reply.integer(4), reply.string())[0])
    _cluster_id, _any_broker = reply.string(), reply.integer(4)
    partitions = {}
    for _ in reply.items():
        _error, topic, _internal = reply.integer(2), reply.string(), reply.integer(1)
        for _ in reply.items():
            _error, number, leader = reply.integer(2), reply.integer(4), reply.integer(4)
            epoch = reply.integer(4)
            replicas, isr, _offline = (reply.array(lambda: reply.integer(4)) for _ in range(3))
            partitions[f"{topic}:{number}"] = Placement(leader, epoch, tuple(replicas), frozenset(isr))
    return View(frozenset(brokers), partitions)


def quorum(address: str) -> Quorum:
    topic = b"__cluster_metadata"
    body = varint(2) + varint(len(topic) + 1) + topic + varint(2) + int32(0) + b"\0\0\0"
    reply = call(address, DESCRIBE_QUORUM, 0, body, flexible=True)
    reply.check_error("the quorum")
    _topics, _name, _partitions, _number = reply.items(), reply.string(), reply.items(), reply.integer(4)
    reply.check_error("the quorum's partition")
    leader, epoch, _high_watermark = reply.integer(4), reply.integer(4), reply.integer(8)

    def replica() -> tuple[int, int]:
        state = reply.integer(4), reply.integer(8)
        reply.skip_tags()
        return state

    return Quorum(leader, epoch, dict(reply.array(replica)), dict(reply.array(replica)))


def create_topic(
    address: str, name: str, replicas: Sequence[Sequence[int]], settings: Mapping[str, object]
) -> None:
    """`replicas` has the brokers of each partition, its leader first."""
    assignment = array(*(int32(number) + array(*map(int32, ids)) for number, ids in enumerate(replicas)))
    configs = array(*(string(key) + string(str(value)) for key, value in settings.items()))
    topic = string(name) + struct.pack(">ih", -1, -1) + assignment + configs
    reply = call(address, CREATE_TOPICS, 2, array(topic) + int32(30_000) + b"\0", wait=40)
    _throttle, _topics, _name = reply.integer(4), reply.items(), reply.string()
    reply.check_error(f"the new topic {name}")


def delete_topics(address: str, names: Sequence[str]) -> None:
    """One that is gone already counts as deleted, so that the request can be repeated."""
    reply = call(address, DELETE_TOPICS, 1, array(*map(string, names)) + int32(5000), wait=10)
    reply.integer(4)
    for _ in reply.items():
        name, code = reply.string(), reply.integer(2)
        if code not in (0, UNKNOWN_TOPIC_OR_PARTITION):
            raise Refusal(f"error {code} for the deletion of {name}")


def delete_records(address: str, partition: str, before: int) -> None:
    topic, _, number = partition.rpartition(":")
    wanted = string(topic) + array(struct.pack(">iq", int(number), before))
    reply = call(address, DELETE_RECORDS, 1, array(wanted) + int32(5000), wait=10)
    _throttle, _topics, _name = reply.integer(4), reply.items(), reply.string()
    _partitions, _number, _start = reply.items(), reply.integer(4), reply.integer(8)
    reply.check_error(f"the deletion of records of {partition}")


def reassign(address: str, partition: str, replicas: Sequence[int]) -> None:
    topic, _, number = partition.rpartition(":")
    target = int32(int(number)) + varint(len(replicas) + 1) + b"".join(map(int32, replicas))
    body = int32(5000) + varint(2) + varint(len(topic) + 1) + topic.encode() + varint(2) + target + b"\0\0\0"
    reply = call(address, ALTER_PARTITION_REASSIGNMENTS, 0, body, flexible=True, wait=10)
    reply.integer(4)
    reply.check_error("a reassignment")
    _message, _topics, _name = reply.string(), reply.items(), reply.string()
    _partitions, _number = reply.items(), reply.integer(4)
    reply.check_error(f"the reassignment of {partition}")


def first_batches(address: str, partition: str) -> bytes:
    """Up to 1 MiB from offset 0."""
    topic, _, number = partition.rpartition(":")
    wanted = string(topic) + array(struct.pack(">iqi", int(number), 0, 1 << 20))
    reply = call(address, FETCH, 4, struct.pack(">iiiib", -1, 0, 0, 1 << 20, 0) + array(wanted))
    _throttle, _topics, _name = reply.integer(4), reply.items(), reply.string()
    _partitions, _number = reply.items(), reply.integer(4)
    reply.check_error(f"a fetch from {partition}")
    _high_watermark, _stable, _aborted = (
        reply.integer(8),
        reply.integer(8),
        reply.array(lambda: reply.take(16)),
    )
    return reply.blob()


def damaged_replicas(address: str) -> int:
    """How many damaged replicas the node knows of. Release 0.1.0 has no such gauge."""
    with socket.create_connection((address, METRICS_PORT), 2) as connection:
        connection.sendall(b"GET /metrics HTTP/1.1\r\nHost: chaos\r\nConnection: close\r\n\r\n")
        with connection.makefile("r") as reply:
            status, *lines = reply.read().splitlines() or [""]
    if " 200 " not in status:
        raise Refusal(f"{address} answers a scrape with {status!r}")
    return sum(int(line.split()[-1]) for line in lines if line.startswith("spool_damaged_replicas"))


def end_offset(address: str, partition: str, stable: bool) -> int:
    """The last stable offset, or else the high watermark."""
    topic, _, number = partition.rpartition(":")
    latest = string(topic) + array(struct.pack(">iq", int(number), -1))
    reply = call(address, LIST_OFFSETS, 2, int32(-1) + bytes([stable]) + array(latest))
    _throttle, _topics, _name = reply.integer(4), reply.items(), reply.string()
    _partitions, _number = reply.items(), reply.integer(4)
    reply.check_error(f"the end of {partition}")
    _timestamp = reply.integer(8)
    return reply.integer(8)


def transactions(address: str) -> dict[str, str]:
    """The state of each transactional id that this broker coordinates."""
    reply = call(address, LIST_TRANSACTIONS, 0, varint(1) + varint(1) + b"\0", flexible=True)
    reply.integer(4)
    reply.check_error("the list of transactions")
    _unknown_states = reply.array(reply.string)
    states = {}
    for _ in reply.items():
        name, _producer_id = reply.string(), reply.integer(8)
        states[name] = reply.string()
        reply.skip_tags()
    return states


def committed_offsets(address: str, group: str) -> dict[str, int]:
    return {partition: offset for partition, (offset, _) in commits(address, group).items()}


def commits(address: str, group: str) -> dict[str, tuple[int, str]]:
    """Each offset with its metadata."""
    reply = call(address, FIND_COORDINATOR, 0, string(group))
    reply.check_error(f"the coordinator of {group}")
    reply.integer(4)
    reply = call(reply.string(), OFFSET_FETCH, 2, string(group) + int32(-1))
    offsets = {}
    for _ in reply.items():
        topic = reply.string()
        for _ in reply.items():
            number, offset, metadata = reply.integer(4), reply.integer(8), reply.string()
            reply.check_error(f"the offset of {group} in {topic}:{number}")
            offsets[f"{topic}:{number}"] = offset, metadata
    reply.check_error(f"the offsets of {group}")
    return offsets
