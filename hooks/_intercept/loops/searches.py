"""Decides when to search for new loops: after a forward pass with a new number of nodes."""

_LONGEST_WAIT = 256  # backward passes
_TRIES = 3  # passes of several kinds may take turns


class SearchSchedule:
    """Backs off exponentially, as sequences of varying length change the number at every step."""

    def __init__(self) -> None:
        self._searched: set[int] = set()
        self._noticed: set[int] = set()
        self._tries = self._wait = self._count = 0
        self.is_due = False
        """The next forward pass that is recorded should be searched."""

    def note_search(self, nodes: int) -> None:
        """Notes a forward pass that was searched from end to end."""
        self._tries = max(self._tries - 1, 0) if nodes in self._searched else 0
        self._searched.add(nodes)
        self._count += 1
        self._wait = min((1 << min(self._count, 16)) >> 3, _LONGEST_WAIT)
        self.is_due = self._tries > 0 and self._wait <= 0

    def note_pass(self, nodes: int, was_recorded: bool) -> None:
        """Notes a forward pass that was not searched, and makes a search due if its size is new.

        Recording adds nodes, so the new size of a pass that was not recorded gets one search only.
        """
        self._wait -= 1
        if nodes not in self._searched and was_recorded:
            self._tries = _TRIES
        elif nodes not in self._searched and nodes not in self._noticed:
            self._noticed.add(nodes)
            self._tries = max(self._tries, 1)
        self.is_due = self._tries > 0 and self._wait <= 0
