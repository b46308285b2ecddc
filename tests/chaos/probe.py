"""Questions to one named broker, on the wire, since a client library picks its broker and caches answers."""

import socket
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wire import Reader, Refusal, array, string, varint

CLIENT_PORT, CONTROLLER_PORT = 9092, 9093
LIST_OFFSETS, METADATA, OFFSET_FETCH, FIND_COORDINATOR, CREATE_TOPICS = 2, 3, 9, 10, 19
DESCRIBE_QUORUM, LIST_TRANSACTIONS = 55, 66
# What a broker that is down, cut off or not ready makes of a question.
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


def call(
    address: str, key: int, version: int, body: bytes, flexible: bool = False, wait: float = 2
) -> Reader:
    request = struct.pack(">hhi", key, version, 0) + string("chaos") + (b"\0" if flexible else b"") + body
    with socket.create_connection((address, CLIENT_PORT), wait) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        with connection.makefile("rb") as replies:
            size = int.from_bytes(replies.read(4), "big")
            data = replies.read(size)
    if not data or len(data) < size:
        raise ConnectionError(f"{address} hung up on request {key}")
    reply = Reader(data[4:], flexible)
    reply.skip_tags()
    return reply


def int32(number: int) -> bytes:
    return struct.pack(">i", number)


def view(address: str) -> View:
    reply = call(address, METADATA, 7, int32(-1) + b"\0")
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
