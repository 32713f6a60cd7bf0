from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow.domain.fleet.packing import PlannedVacancy
from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.placement import place
from megaflow.domain.scheduling.prefetch import AHEAD, Prefetcher
from megaflow.schemas import events as e
from megaflow.schemas.fleet_settings import HostSettings
from megaflow.schemas.machines import Size
from tests.builders import request, task
from tests.domain.scheduling.book import Book, host, size


def instances(count, room=None, **fields):
    return {f"host-{n}": host(room or size(8, 8), instance=f"i-{n}", **fields) for n in range(count)}


def locality(**held):
    found = ImageLocality()
    for name, images in held.items():
        found.update(name, images)
    return found


SIZES = st.builds(size, st.integers(1, 5), st.integers(1, 5), st.integers(0, 5))


@given(st.lists(st.one_of(SIZES, st.integers(0, 99)), max_size=60))
def test_no_host_is_promised_more_than_its_room_and_a_saved_ledger_agrees(moves):
    book, room = Book(), size(8, 8, 8)
    hosts = {"own": host(room), **instances(2, room)}
    for move in moves:
        if isinstance(move, Size):
            book.want(move, images=[f"image-{move.disk_mb}"])
        elif slots := list(book.ledger.slots):
            (book.free if move % 3 else book.want_next)(slots[move % len(slots)])
        book.place(hosts)

        for name in hosts:
            assert Size.sum(it.wanted.size for it in book.ledger.slots.values() if it.host == name).fits(room)
    assert Ledger.model_validate_json(book.ledger.model_dump_json()) == book.ledger


@pytest.mark.parametrize("needs", [size(cpus=3), size(gb=3), size(disk=3)])
def test_each_resource_limits_a_host(needs):
    book = Book()
    for _ in range(4):
        book.want(needs)

    assert len(book.place({"own": host(size(8, 8, 8))})) == 2


def test_overcommit_adds_sandboxes_and_lets_none_be_larger_than_the_real_memory():
    book, room = Book(), HostSettings(memory_overcommit=3, reserved_memory_mb=1024).room(8, 5 * 1024, None)
    too_large = book.want(size(gb=5))
    fitting = [book.want(size(gb=4)) for _ in range(4)]

    assert list(book.place({"own": host(room)})) == fitting[:3]
    assert not PlannedVacancy.of("persistent", None, room).takes(book.ledger.slots[too_large].wanted)


def test_own_machines_are_filled_evenly_and_first_and_instances_one_at_a_time():
    book = Book()
    hosts = {**instances(3), "a": host(size(2, 2)), "b": host(size(2, 2))}
    first = [book.want() for _ in range(2)]
    assert book.place(hosts) == dict(zip(first, "ab", strict=True))

    for _ in range(12):
        book.want()
    assert Counter(book.place(hosts).values()) == {"a": 1, "b": 1, "host-0": 8, "host-1": 2}


@pytest.mark.parametrize("is_graded_apart", [False, True])
def test_a_large_sandbox_is_not_starved_by_a_stream_of_small_ones(is_graded_apart):
    book, hosts = Book(), {"a": host(size(4, 4)), "b": host(size(4, 4))}
    for _ in range(8):
        book.want()
    running = list(book.place(hosts))
    large = book.want(size(4, 4))

    for _ in range(30):
        book.want()
        done = running.pop(0)
        if is_graded_apart and book.ledger.slots[done].wanted.sandbox == 1:
            book.want_next(done)
        else:
            book.free(done)
        running += book.place(hosts)
        if large in running:
            break

    assert large in running


def test_small_sandboxes_use_the_other_hosts_while_one_empties_for_a_large_one():
    book, hosts = Book(), {"a": host(size(4, 4)), "b": host(size(4, 4))}
    for _ in range(3):
        book.want()
    book.place(hosts)
    book.want(size(4, 4))
    small = book.want()

    assert book.place(hosts) == {small: "a"}


def test_a_sandbox_that_no_host_could_hold_keeps_no_room_empty():
    book = Book()
    book.want(size(9, 9))
    small = book.want()

    assert book.place({"a": host(size(4, 4))}) == {small: "a"}


def test_the_samples_of_a_task_go_to_as_few_hosts_as_hold_them():
    book, hosts = Book(), {name: host(size(8, 8)) for name in "abcdef"}
    for _ in range(5):
        book.want(images=["one"])
    used = set(book.place(hosts).values())
    for _ in range(11):
        book.want(images=["one"])

    assert len(used) == 1
    assert len(used | set(book.place(hosts).values())) == 2


@pytest.mark.parametrize(
    ("image", "chosen"),
    [("sets/sympy-9:latest", "b"), ("sets/django-1", "b"), ("sets/django-2", "b"), ("unheard-of", "a")],
)
def test_a_host_with_the_image_or_else_with_most_of_its_layers_is_chosen(image, chosen):
    book, hosts = Book(), {"a": host(size(8, 8)), "b": host(size(8, 8)), "full": host(size(0, 0))}
    held = locality(
        a={"other": ["base"]},
        b={"sets/sympy-9:latest": ["base", "sympy"], "tool": ["base", "django"]},
        full={"sets/django-1": ["base", "django", "own"]},
    )
    rollout = book.want(images=[image])

    assert book.place(hosts, held) == {rollout: chosen}


def test_a_sandbox_that_was_crowded_out_goes_to_the_emptiest_other_host_or_else_back():
    book, hosts = Book(), instances(3)
    crowded = book.want(images=["one"])
    book.place({"host-0": hosts["host-0"]})
    for name, gb in (("host-1", 5), ("host-2", 2)):
        book.want(size(gb=gb), images=["one"] if name == "host-1" else [])
        book.place({name: hosts[name]})
    book.write((crowded, e.EnvRequested(sandbox=2, size=size(), images=["one"], is_crowded_out=True)))

    assert [it.host for _, it in place(book.ledger, hosts)] == ["host-2"]
    assert [it.host for _, it in place(book.ledger, {"host-0": hosts["host-0"]})] == ["host-0"]


def test_a_host_that_has_gone_holds_nothing():
    held = locality(a={"sets/django-1": ["base"]}, b={"other": ["base"]})
    held.update("a", {})

    assert (list(held.holders("sets/django-1")), held.nearest("sets/django-2", ["a", "b"])) == ([], [])


def test_an_ephemeral_instance_serves_one_rollout_and_its_grader_and_nobody_after():
    book, hosts = Book(), {**instances(2, mode="ephemeral"), "own": host(size(0, 0))}
    first, second, _ = (book.want(mode="ephemeral") for _ in range(3))
    book.want()
    assert book.place(hosts) == {first: "host-0", second: "host-1"}

    book.want_next(second)
    assert not book.ledger.is_vacant("i-1")
    book.free(first)

    assert book.place(hosts) == {second: "host-1"}
    assert book.ledger.is_vacant("i-0")


def test_a_stale_scheduler_cannot_give_an_ephemeral_instance_a_second_rollout():
    book = Book()
    first, second = book.want(mode="ephemeral"), book.want(mode="ephemeral")
    placed = e.EnvPlaced(sandbox=1, host="host-0", instance="i-0")

    assert book.write((first, placed), (second, placed)) == [first]


@pytest.mark.parametrize("is_placed_first", [False, True])
def test_of_a_placement_and_a_retirement_only_the_first_counts(is_placed_first):
    book = Book()
    book.want()
    entries = [("i-0", e.InstanceRetired()), *place(book.ledger, instances(1))]

    told = book.write(*(reversed(entries) if is_placed_first else entries))

    assert (bool(told), "i-0" in book.ledger.retired) == (is_placed_first, not is_placed_first)


def test_an_instance_under_a_warning_takes_nothing_more():
    book, hosts = Book(), instances(2)
    book.want()
    book.place(hosts)
    book.write(("i-0", e.InstanceRetired(is_forced=True)))
    later = book.want()

    assert book.place(hosts) == {later: "host-1"}


@pytest.mark.parametrize(("mode", "price"), [("persistent", 0.2), ("ephemeral", 0.4)])
def test_a_sandbox_pays_for_the_resource_that_it_takes_most_of(mode, price):
    book = Book()
    book.want(size(cpus=1, gb=4), mode=mode)

    ((_, placed),) = place(book.ledger, instances(1, price=0.4, mode=mode))

    assert placed.price == price


def test_the_next_images_are_each_prefetched_once_unless_a_host_has_them():
    waiting = [
        request(task=task(f"t{n}", environment={"image": f"{n}-image"}), sample=s) for n in range(9) for s in (0, 1)
    ]
    prefetcher, hosts, held = Prefetcher(), {"a": host(), "b": host(), "c": host()}, locality(a={"0-image": []})

    chosen = prefetcher.choose(Ledger(), hosts, held, waiting)

    assert [it.environment.image for _, it in chosen] == [f"{n}-image" for n in range(1, AHEAD)]
    assert {name for name, _ in chosen} == set(hosts)
    assert prefetcher.choose(Ledger(), hosts, held, waiting) == []
