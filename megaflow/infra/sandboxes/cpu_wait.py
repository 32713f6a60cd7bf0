"""How long a sandbox has waited for CPUs that it was promised, because the machine was busy with other work."""

_TICKS_A_SECOND = 100
_LONGEST_INTERVAL = 2.0
"""A longer one means that this process was frozen, which a stopwatch leaves out already."""
_MOST_SURPLUS = 1.0


class CpuWait:
    """It compares the CPU time that the sandbox got with what its runnable threads could have used, up to `cpus`.

    So a sleep, a hang, and an endless loop that has its CPUs add nothing, however many threads the loop has.
    """

    def __init__(self, cpus: float) -> None:
        self.seconds = 0.0
        self._cpus = cpus
        self._last: tuple[float, int, int] | None = None
        self._surplus = 0.0
        """CPU time comes in bursts, so what one interval got too much is set against the next."""

    def restart(self) -> None:
        """Nothing is known of the time since the last sample."""
        self._last, self._surplus = None, 0

    def add(self, now: float, ticks: int, runnable: int) -> None:
        """`ticks` is the CPU time of all its processes so far, and `runnable` how many threads want a CPU now."""
        last, self._last = self._last, (now, ticks, runnable)
        if not last or not (wanted := min(runnable, last[2], self._cpus)) or now <= last[0]:
            return
        interval, got = now - last[0], max(0, ticks - last[1]) / _TICKS_A_SECOND
        waited = (1 - got / wanted / interval) * min(interval, _LONGEST_INTERVAL) - self._surplus
        self.seconds += max(waited, 0)
        self._surplus = min(max(-waited, 0), _MOST_SURPLUS)
