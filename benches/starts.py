"""How long a broker takes to start, with no data and with much."""

import json
import time
from collections.abc import Callable

from brokers import START_TIMEOUT_SECONDS, Broker
from launcher import Failure

Figures = dict[str, float]


def fill(broker: Broker, size: float, flags: str) -> str:
    """Writes until a new topic has `size` bytes, and returns its name."""
    whole = "--topic-config retention.bytes=-1 --topic-config segment.bytes=67108864 --timeout 10m"
    result = broker.bench(f"produce {flags} {whole} --max-disk {size:.0f} --warmup 0 --duration 1h --keep")
    return str(result["broker"]["kept_topics"][0])


def seconds_to_serve(broker: Broker, topic: str) -> float:
    """From a launch until every partition's leader answers with its end offset."""
    broker.launch()
    while time.time() < broker.started + START_TIMEOUT_SECONDS:
        broker.require_running()
        try:
            [described] = json.loads(broker.console("topics", "describe", topic, "--json"))
            if all(partition["end_offset"] is not None for partition in described["partitions"]):
                return time.time() - broker.started
        except Failure:
            time.sleep(0.01)
    raise Failure(f"{broker} does not serve {topic}")


def first_record(broker: Broker) -> Figures:
    """One request, due at once; then the broker idles for the rest of the two seconds."""
    result = broker.bench("produce --connections 1 --rate 1 --batch-records 2 --warmup 0 --duration 2s")
    acknowledged = result["started_unix_seconds"] + result["latency"]["ack"]["max_us"] / 1e6
    return {"s": acknowledged - broker.started, "MB resident": broker.memory_bytes("VmRSS") / 1e6}


def restart(broker: Broker) -> Figures:
    topic = fill(broker, 10e9, "--partitions 1000 --batch-records 128")
    broker.kill()
    return {"s": seconds_to_serve(broker, topic)}


STARTS: dict[str, tuple[str, Callable[[Broker], Figures]]] = {
    "restart": ("kill -9 after writing 10 GB to 1,000 partitions: until all are served", restart),
    "start": ("Start to first acknowledged record; memory when idle after it", first_record),
}
