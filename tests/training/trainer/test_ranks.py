"""How the trainer's processes part."""

import pytest

from tests.services.engines import run_with_torch

pytestmark = pytest.mark.real_model

COUNT_THREADS = """
from pathlib import Path
from megaflow.training.trainer.ranks import joined

def count():
    print(sum("gloo" in it.read_text() for it in Path("/proc/self/task").glob("*/comm")))

with joined() as ranks:
    count()
count()
"""


def test_no_thread_of_gloo_is_left_to_abort_a_finished_run_though_the_ranks_are_still_held():
    during, after = map(int, run_with_torch("-c", COUNT_THREADS).split())
    assert during > 0
    assert after == 0
