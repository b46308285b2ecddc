"""The loads that the rows put on a broker. Each returns the numbers of one run."""

import contextlib
import os
import random
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from brokers import Broker
from comparison import Result, bench_load, output_of
from launcher import Failure


@dataclass(frozen=True)
class Run:
    broker: Broker
    warmup: float
    seconds: float
    output: Path


Trial = Callable[[Run], Result]

LATENCY = "end-to-end --record-size 1KiB --batch-records 1 --connections 1 --rate 5000"
COLD_BYTES_PER_SECOND = 50e6
# For each second of the run. At 100 MiB/s, which is what the latency settings allow, a pass takes longer.
DIRTY_BYTES_PER_SECOND = 60e6
# Records of 1 KiB in a batch, when the load is only there to fill the logs.
FILLING_RECORDS = 128


def bench(flags: str) -> Trial:
    def trial(run: Run) -> Result:
        broker = run.broker
        words = [*flags.split(), "--bootstrap-server", broker.address, f"--broker-pid={broker.pid}"]
        if "--duration" not in words:
            words += [f"--warmup={run.warmup}s", f"--duration={run.seconds}s"]
        if words[0] == "consume" and broker.contender.kind != "floor":
            words.append(f"--broker-log-dir={broker.directory / 'data'}")
        return bench_load(broker.tools, words, broker.contender.name, run.output)

    return trial


def commits(run: Run) -> Result:
    program = run.broker.yardstick("commit_load")
    return {"rate": float(output_of([program, run.broker.address, "8", str(run.warmup), str(run.seconds)]))}


def first_record(run: Run) -> Result:
    """One request, due at once; then the broker idles for the rest of the two seconds."""
    result = bench("produce --connections 1 --rate 1 --batch-records 2 --warmup 0 --duration 2s")(run)
    acknowledged = result["started_unix_seconds"] + result["latency"]["ack"]["max_us"] / 1e6
    return {"seconds": acknowledged - run.broker.started, "bytes": run.broker.resident_bytes()}


def crowd_load(broker: Broker, partitions: int, connections: int, *rest: float | str) -> str:
    topic = f"crowd-{partitions}"
    words = [broker.address, topic, partitions, connections, *rest]
    return output_of([broker.yardstick("crowd_load"), *map(str, words)])


def crowd(partitions: int, connections: int, busy: int) -> Trial:
    def trial(run: Run) -> Result:
        run.broker.create(f"crowd-{partitions}", partitions)
        rate = crowd_load(run.broker, partitions, connections, busy, 1, run.warmup, f"{run.seconds}s")
        return {"rate": float(rate), "bytes": run.broker.peak_bytes()}

    return trial


def fill(broker: Broker, partitions: int, size: float) -> None:
    broker.create(f"crowd-{partitions}", partitions)
    crowd_load(broker, partitions, 4, 4, FILLING_RECORDS, 0, size)


def seconds_to_serve(broker: Broker, partitions: int) -> float:
    """From a launch until every partition has acknowledged a record."""
    broker.launch()
    crowd_load(broker, partitions, 100, 0, 1, 0, "0s")
    return time.time() - broker.started


def restart(partitions: int, size: float) -> Trial:
    def trial(run: Run) -> Result:
        fill(run.broker, partitions, size)
        run.broker.kill()
        return {"seconds": seconds_to_serve(run.broker, partitions)}

    return trial


def write_keyed(broker: Broker, topic: str, size: float) -> None:
    """Records of 1 kB, with a third as many keys, so that compaction rewrites nearly every batch."""
    count, keys = int(size / 1000), random.Random(1)
    lines = b"".join(b"%09d:%0990d\n" % (keys.randrange(count // 3), number) for number in range(count))
    command = [broker.tools, "produce", topic, "--key-separator=:", "--bootstrap-server", broker.address]
    done = subprocess.run([str(word) for word in command], input=lines, capture_output=True, check=False)
    if done.returncode != 0:
        raise Failure(f"cannot fill {topic}: {done.stderr.decode(errors='replace')}")


def evict(segments: list[Path]) -> None:
    for segment in segments:
        with segment.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def cold_reader(broker: Broker, topic: str) -> Iterator[None]:
    """It has the kernel drop the replies unread, so as to take little of the load's CPU."""
    done, name = threading.Event(), struct.pack(">h", len(topic)) + topic.encode()

    def read() -> None:
        with socket.create_connection(("127.0.0.1", broker.port)) as link:
            started, offset, sink = time.monotonic(), 0, bytearray(2 << 20)
            while not done.wait(started + offset * 1000 / COLD_BYTES_PER_SECOND - time.monotonic()):
                # Fetch 4, for 1 MB of partition 0.
                head = struct.pack(">hhihiiiibi", 1, 4, 0, -1, -1, 0, 0, 10**6, 0, 1)
                request = head + name + struct.pack(">iiqi", 1, 0, offset, 10**6)
                link.sendall(struct.pack(">i", len(request)) + request)
                (size,) = struct.unpack(">i", link.recv(4, socket.MSG_WAITALL))
                link.recv_into(sink, size, socket.MSG_WAITALL | socket.MSG_TRUNC)
                offset += 1000

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def stored_bytes(broker: Broker, topic: str) -> int:
    total = 0
    for segment in broker.segments(topic):
        with contextlib.suppress(FileNotFoundError):
            total += segment.stat().st_size
    return total


def disturbed_latency(run: Run) -> Result:
    broker, seconds = run.broker, run.warmup + run.seconds + 1
    with (
        broker.topic() as cold,
        broker.topic("min.cleanable.dirty.ratio=0", "segment.bytes=16777216") as dirty,
    ):
        write_keyed(broker, cold, COLD_BYTES_PER_SECOND * seconds)
        write_keyed(broker, dirty, DIRTY_BYTES_PER_SECOND * seconds)
        os.sync()
        evict(broker.segments(cold))
        before, read_before = stored_bytes(broker, dirty), broker.counter("io", "read_bytes")
        broker.console("configs", "alter", f"--topic={dirty}", "--add-config=cleanup.policy=compact")
        with cold_reader(broker, cold):
            result = bench(LATENCY)(run)
        result["disk_bytes"] = broker.counter("io", "read_bytes") - read_before
        limit = time.monotonic() + 300
        if stored_bytes(broker, dirty) < before * 0.4:
            result["warnings"].append("the compaction had ended before the run did")
        while stored_bytes(broker, dirty) >= before * 0.4:
            if time.monotonic() > limit:
                raise Failure("the topic was not compacted")
            time.sleep(0.2)
    return result
