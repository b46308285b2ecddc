"""What the members of one group have reported, checked event by event against the rules that always hold:

- a partition has at most one owner, and only its owner reads it;
- a new owner starts exactly at the last committed offset, and then skips and repeats nothing;
- a partition's records come in the order of their writing, each with its key, and a key stays in its partition.

Once brokers are killed under load, a commit may fail, or be stored though its answer is lost. A reader may then
go on from anywhere between the last confirmed commit and the first unread record. clients.py names the
clients for which more has to be allowed.
"""

from collections import Counter, defaultdict

from checks import expect, require
from clients import Client


class Ledger:
    def __init__(self) -> None:
        self.running: set[str] = set()
        self.closing: set[str] = set()
        self.owners: dict[str, str] = {}
        self.positions: dict[str, int] = {}
        self.committed: dict[str, int] = {}
        self.values: dict[str, list[int]] = defaultdict(list)
        self.newest: dict[str, int] = {}
        self.partition_of_key: dict[tuple[str, str], str] = {}
        self.gains: Counter[str] = Counter()
        self.losses: Counter[str] = Counter()
        self.acknowledged = 0
        self.duplicates = 0
        # The client, once brokers are killed under it.
        self.retrying: Client | None = None

    @property
    def may_overlap(self) -> bool:
        return self.retrying is not None and not self.retrying.keeps_member_id

    def owned_by(self, member: str) -> set[str]:
        return {partition for partition, owner in self.owners.items() if owner == member}

    def ends(self) -> dict[str, int]:
        return {partition: len(values) for partition, values in self.values.items()}

    def values_of(self, topic: str) -> list[int]:
        parts = (values for partition, values in self.values.items() if partition.startswith(f"{topic}:"))
        return sorted(value for values in parts for value in set(values))

    def apply(self, name: str, event: str, words: list[str]) -> None:
        match event, words:
            case "assigned", _:
                if name not in self.closing:
                    self.assign(name, words)
            case "revoked", _:
                self.revoke(name, self.owned_by(name).intersection(words))
            case "record", [partition, offset, key, value]:
                self.read(name, partition, int(offset), key, int(value))
            case "committed", [partition, offset]:
                self.committed[partition] = int(offset)
            case "acknowledged", [count]:
                self.acknowledged = int(count)
            case "closing", []:
                self.closing.add(name)
                self.revoke(name, self.owned_by(name))
            case "done", []:
                self.closing.discard(name)
                self.running.discard(name)
            case _:
                require(False, " ".join([name, event, *words]))

    def assign(self, member: str, partitions: list[str]) -> None:
        for partition in partitions:
            owner = self.owners.get(partition)
            require(
                owner is None or self.may_overlap, f"{member} was given {partition} while {owner} owned it"
            )
            self.owners[partition] = member
            self.positions[partition] = self.committed.get(partition, 0)
        self.gains[member] += len(partitions)

    def revoke(self, member: str, partitions: set[str]) -> None:
        for partition in partitions:
            del self.owners[partition]
        self.losses[member] += len(partitions)

    def read(self, member: str, partition: str, offset: int, key: str, value: int) -> None:
        if not self.may_overlap:
            expect(f"the reader of {partition}", member, self.owners.get(partition))
        if self.retrying:
            is_bound = self.retrying.confirms_commits and not self.may_overlap
            least = self.committed.get(partition, 0) if is_bound else 0
            self.positions[partition] = min(max(least, offset), len(self.values[partition]))
        expect(f"the offset at which {member} reads {partition}", offset, self.positions[partition])
        self.positions[partition] += 1
        expect(f"the key of {value}", key, f"key-{value % 50}")
        home = self.partition_of_key.setdefault((partition.split(":")[0], key), partition)
        expect(f"the partition of {key}", partition, home)
        values = self.values[partition]
        if offset < len(values):
            expect(f"offset {offset} of {partition}, read again", value, values[offset])
            return
        if value > self.newest.get(partition, -1):
            self.newest[partition] = value
        else:
            may_repeat = self.retrying is not None and not self.retrying.is_idempotent
            require(may_repeat and value in values, f"{value} is out of order in {partition}")
            self.duplicates += 1
        values.append(value)
