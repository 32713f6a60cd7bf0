"""The packaged examples are sound."""

import pytest

from megaflow.tasksets import EXAMPLES, load


@pytest.mark.parametrize("loaded", list(load([str(EXAMPLES)])), ids=lambda loaded: loaded.task.name)
async def test_the_solution_earns_one_and_doing_nothing_zero(grade, loaded):
    assert not loaded.task.environment.network
    assert await grade(loaded, solve=True) == "1"
    assert await grade(loaded) == "0"
