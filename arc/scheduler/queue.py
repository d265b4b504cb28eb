"""The sequences that wait for a row."""

from collections import Counter, deque
from collections.abc import Iterable

from arc.scheduler.sequence import Sequence


class WaitingQueue:
    """Preempted sequences go first. Then it is the turn of the oldest parent that has fewest running.

    So a request waits for one choice of each earlier request, however many choices those have.
    """

    def __init__(self) -> None:
        self.preempted: deque[Sequence] = deque()
        self._by_parent: dict[str, deque[Sequence]] = {}  # oldest first
        self._new = 0

    def __len__(self) -> int:
        return len(self.preempted) + self._new

    def add(self, sequence: Sequence) -> None:
        self._by_parent.setdefault(sequence.parent, deque()).append(sequence)
        self._new += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.preempted:
            self.preempted.remove(sequence)
            return
        self._by_parent[sequence.parent].remove(sequence)
        self._new -= 1
        if not self._by_parent[sequence.parent]:
            del self._by_parent[sequence.parent]

    def first(self, running: Iterable[Sequence]) -> Sequence:
        """The next to be admitted. There must be one."""
        if self.preempted:
            return self.preempted[0]
        rows = Counter(sequence.parent for sequence in running)
        without_rows = next((parent for parent in self._by_parent if not rows[parent]), None)
        return self._by_parent[without_rows or min(self._by_parent, key=rows.__getitem__)][0]
