"""When verl's engines stood still for training and a weight sync, as told by their answers."""

import math
from itertools import takewhile


class Pauses:
    """verl hides a pause from its callers. But nothing is answered in one, and the global step is higher after it.

    So the silence before a step's first answer is taken for a pause. That errs by a little, in the agent's favour.
    """

    def __init__(self) -> None:
        self._step = -1
        self._last_answer = -math.inf
        self._spans: list[tuple[float, float]] = []

    def waited(self, began: float, now: float, step: int) -> float:
        """Take note of an answer that ended under `step`, and return its seconds that fell into pauses."""
        if step > self._step:
            self._step = step
            self._spans.append((self._last_answer, now))
        self._last_answer = now

        met = takewhile(lambda span: span[1] > began, reversed(self._spans))
        return sum(end - max(start, began) for start, end in met)
