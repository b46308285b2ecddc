"""Copies of partitions' folders, taken while their nodes run, as an operator's backup is."""

import contextlib
import shutil
from pathlib import Path

from .cluster import Node


class Backups:
    """Has at most one copy of a replica under each label."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, node: Node, partition: str, label: str) -> Path:
        return self.folder / label / node.data.name / node.folder(partition).name

    def has(self, node: Node, partition: str, label: str) -> bool:
        return self.path(node, partition, label).is_dir()

    def take(self, node: Node, partition: str, label: str) -> None:
        copy = self.path(node, partition, label)
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir(parents=True)
        for file in sorted(node.folder(partition).glob("*")):
            # Retention or compaction may have removed it meanwhile.
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(file, copy)

    def restore(self, node: Node, partition: str, label: str) -> None:
        assert not node.process
        shutil.rmtree(node.folder(partition))
        shutil.copytree(self.path(node, partition, label), node.folder(partition))
