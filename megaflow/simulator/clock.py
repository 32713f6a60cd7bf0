"""Virtual time, and things that are shared evenly as it passes."""

import heapq
from collections.abc import Callable
from itertools import count

Callback = Callable[[], None]


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = count()

    def after(self, seconds: float, then: Callback) -> None:
        heapq.heappush(self._timers, (self.now + max(seconds, 0), next(self._order), then))

    def advance(self, seconds: float) -> None:
        until, timers = self.now + seconds, self._timers
        while timers and timers[0][0] <= until:
            self.now, _, then = heapq.heappop(timers)
            then()
        self.now = until


class SharedResource:
    """A host's CPUs or its link: each user gets an equal part of `capacity` a second, and at most `most`."""

    def __init__(self, clock: VirtualClock, capacity: float, most: float) -> None:
        self._clock, self._capacity, self._most = clock, capacity, most
        self._served = self._rate = self._since = 0.0
        self._ends: dict[Callback, float] = {}
        """For each user, the value of `_served` at which it has had all that it asked for."""
        self._plans = 0

    def use(self, amount: float, then: Callback) -> None:
        self._catch_up()
        self._ends[then] = self._served + amount
        self._plan()

    def leave(self, then: Callback) -> None:
        if then in self._ends:
            self._catch_up()
            del self._ends[then]
            self._plan()

    def _catch_up(self) -> None:
        self._served += self._rate * (self._clock.now - self._since)
        self._since = self._clock.now

    def _plan(self) -> None:
        self._plans = plan = self._plans + 1
        if not self._ends:
            return
        self._rate = min(self._most, self._capacity / len(self._ends))
        first = min(self._ends, key=self._ends.__getitem__)

        def finish() -> None:
            if plan == self._plans:
                self.leave(first)
                first()

        self._clock.after((self._ends[first] - self._served) / self._rate, finish)
