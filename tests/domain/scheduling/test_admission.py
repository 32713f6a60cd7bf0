from collections import Counter

from megaflow.schemas import events as e
from tests.domain.scheduling.book import Book


def with_queues(**lengths):
    book = Book()
    for name, length in lengths.items():
        book.queue(name, length)
    return book


def set_quota(book, queue=None, **fields):
    book.write(("quota", e.QuotaSet(queue=queue, **fields)))


def test_the_total_is_shared_evenly_and_what_one_queue_leaves_goes_to_the_others():
    book = with_queues(a=50, b=50, c=1)

    book.admit(total=9)

    assert book.ledger.usage.held == {"a": 4, "b": 4, "c": 1}


def test_a_total_of_one_goes_round_the_queues():
    book, served = with_queues(a=9, b=9, c=9), Counter()
    for _ in range(9):
        (rollout,) = book.admit(total=1)
        served[book.ledger.slots[rollout].queue] += 1
        book.free(rollout)

    assert served == {"a": 3, "b": 3, "c": 3}


def test_a_quota_takes_the_place_of_the_setting_until_it_is_cleared():
    book = with_queues(a=20, b=20)
    set_quota(book, "a", concurrency=0)
    set_quota(book, "b", concurrency=7)
    book.admit(limit=3)
    assert +book.ledger.usage.held == {"b": 7}

    set_quota(book, "a")
    book.admit(limit=3)
    assert book.ledger.usage.held == {"a": 3, "b": 7}


def test_proposals_that_were_made_before_a_limit_was_lowered_do_not_pass_it():
    for queue in ("a", None):
        book = with_queues(a=9)
        stale = book.proposals()
        set_quota(book, queue, concurrency=2)

        assert len(book.write(*stale)) == 2


def test_a_queue_stops_within_one_rollout_of_its_spend_and_blocks_no_other():
    book = with_queues(a=99)
    set_quota(book, "a", spend=10.5)
    running = book.admit(limit=4)
    while running:
        book.free(running.pop(0), cost=1)
        running += book.admit(limit=4)
    assert book.ledger.spent["a"].dollars == 11

    book.queue("b", 1)
    assert len(book.admit(limit=4)) == 1

    set_quota(book, "a", spend=2, resets_spent=True)
    assert len(book.admit(limit=4)) == 2
