import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow.domain.scheduling import admission
from megaflow.domain.scheduling.admission import Backlog
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.placement import place
from megaflow.schemas import events as e
from tests.builders import event, request, task


def admit(ledger, backlogs):
    return admission.admit(ledger, backlogs, pause_after=4)


def write(ledger, entries):
    told = []
    for subject, data in entries:
        told += ledger.apply(event(data, subject), ledger.offset)
        ledger.offset += 1
    return told


def backlog(ledger, requests, limit, queue="default"):
    return Backlog(queue, limit, list(enumerate(requests))[ledger.position(queue) :])


def ids(requests):
    return [it.rollout_id for it in requests]


def free(ledger, rollout):
    write(ledger, [(rollout, e.SlotFreed(number=ledger.slots[rollout].number))])


def host(capacity, kind="local"):
    return e.Heartbeat(roles=["host"], kind=kind, capacity=capacity)


@given(st.lists(st.tuples(st.sampled_from(["propose", "write", "free"]), st.integers(0, 99)), min_size=30, max_size=80))
def test_any_interleaving_of_stale_schedulers_keeps_the_order_and_the_limit(moves):
    queues = {name: [request(run=name, sample=n) for n in range(12)] for name in ("a", "b")}
    ledger, unwritten, started = Ledger(), [], []
    for move, pick in moves:
        if move == "propose":
            names = sorted(queues, reverse=bool(pick % 2))
            unwritten += admit(ledger, [backlog(ledger, queues[name], 3, name) for name in names])
        elif move == "write" and unwritten:
            started += write(ledger, [unwritten[pick % len(unwritten)], *unwritten[: pick % 5]])
        elif move == "free" and ledger.slots:
            free(ledger, list(ledger.slots)[pick % len(ledger.slots)])

        for name, requests in queues.items():
            of_queue = [rollout for rollout in started if rollout in ids(requests)]
            assert of_queue == ids(requests)[: len(of_queue)]
            assert sum(slot.queue == name for slot in ledger.slots.values()) <= 3


def test_a_full_queue_blocks_no_other():
    ledger, many, few = Ledger(), [request(sample=n) for n in range(5)], [request(run="other")]

    started = write(ledger, admit(ledger, [backlog(ledger, many, 2), backlog(ledger, few, 2, "other")]))

    assert started == ids([many[0], *few, many[1]])


def test_junk_and_repeats_take_no_slot():
    ledger, first, second = Ledger(), request(), request(sample=1)
    waiting = [None, first, first, second, None]

    started = [rollout for _ in range(2) for rollout in write(ledger, admit(ledger, [backlog(ledger, waiting, 9)]))]

    assert started == ids([first, second])
    assert ledger.position("default") == 5


def test_a_stale_freeing_does_not_free_a_later_slot():
    ledger, twice = Ledger(), [request(), request()]
    write(ledger, admit(ledger, [backlog(ledger, twice[:1], 1)]))
    free(ledger, twice[0].rollout_id)
    write(ledger, admit(ledger, [backlog(ledger, twice, 1)]))

    write(ledger, [(twice[0].rollout_id, e.SlotFreed(number=0))])

    assert ledger.usage.held["default"] == 1


def test_a_cancellation_covers_what_runs_and_waits_but_not_what_comes_later():
    ledger, requests = Ledger(), [request(sample=n) for n in range(4)]
    write(ledger, admit(ledger, [backlog(ledger, requests, 1)]))
    sweep = ledger.offset

    told = write(
        ledger, [("", e.CancelRequested(run="run")), ("", e.CancelAccepted(sweep=sweep, until={"default": 3}))]
    )

    assert told == ids(requests[:1])
    assert write(ledger, admit(ledger, [backlog(ledger, requests, 9)])) == ids(requests[3:])
    write(ledger, [("", e.SweepFinished(sweep=sweep))])
    assert not ledger.sweeps


def test_a_paused_run_lets_others_pass_and_its_requests_are_swept_up_when_it_resumes():
    ledger, requests = Ledger(), [request(), request(run="other"), request(sample=1)]
    write(ledger, [("run", e.RunPaused(run="run", cause="model_not_found"))])

    assert write(ledger, admit(ledger, [backlog(ledger, requests, 9)])) == ids(requests[1:2])

    write(ledger, [("run", e.RunResumed(run="run"))])
    (sweep,) = ledger.sweeps.values()
    assert [sweep.covers("default", n, it.run, it.rollout_id) for n, it in enumerate(requests)] == [True, False, True]


@pytest.mark.parametrize("behind", [[], [request(run="other")]])
def test_a_request_is_not_skipped_for_a_pause_that_has_since_ended(behind):
    ledger, requests = Ledger(), [request(), *behind]
    write(ledger, [("run", e.RunPaused(run="run", cause="by_hand"))])
    stale = admit(ledger, [backlog(ledger, requests, 9)])

    write(ledger, [("run", e.RunResumed(run="run")), *stale])

    assert write(ledger, admit(ledger, [backlog(ledger, requests, 9)])) == ids(requests)


def admitted_before_a_pause(requests, causes):
    ledger, started = Ledger(), 0
    for request_, cause in zip(requests, causes, strict=False):
        if not write(ledger, admit(ledger, [backlog(ledger, requests, 1)])):
            assert ledger.paused
            break
        freed = e.SlotFreed(number=started, task=request_.task.name, cause=cause)
        write(ledger, [(request_.rollout_id, freed)])
        started += 1
    return started


@pytest.mark.parametrize(
    ("tasks", "causes", "started"),
    [
        (1, ["model_unavailable"] * 20, 4),
        (20, ["image_unavailable"] * 20, 4),
        (1, ["verifier_broken"] * 20, 12),
        (20, ["model_unavailable", "sandbox_lost"] * 10, 20),
        (20, ["model_unavailable", "model_unavailable", "model_unavailable", None] * 5, 20),
    ],
)
def test_only_a_burst_of_failures_with_one_cause_pauses_a_run(tasks, causes, started):
    requests = [request(task=task(f"task-{n % tasks}"), sample=n) for n in range(20)]

    assert admitted_before_a_pause(requests, causes) == started


def test_failures_from_before_a_resumption_do_not_pause_the_run_again():
    ledger, rollouts = running(5)
    write(ledger, [("run", e.RunResumed(run="run"))])

    write(ledger, [(it, e.SlotFreed(number=n, cause="model_unavailable")) for n, it in enumerate(rollouts)])

    assert not ledger.streaks


@pytest.mark.parametrize("state", ["draining", "sick"])
def test_a_host_that_is_not_well_gets_no_sandbox(state):
    ledger, (rollout,) = running(1)
    write(ledger, [(rollout, e.EnvRequested(sandbox=1))])

    assert place(ledger, {"host": host(9).model_copy(update={"state": state})}) == []


def running(count):
    ledger, requests = Ledger(), [request(sample=n) for n in range(count)]
    return ledger, write(ledger, admit(ledger, [backlog(ledger, requests, count)]))


def test_a_rebuild_goes_before_later_rollouts_that_asked_earlier_and_no_host_is_overfilled():
    ledger, rollouts = running(3)
    write(ledger, [(rollout, e.EnvRequested(sandbox=n)) for rollout, n in zip(rollouts[::-1], [1, 1, 2], strict=True)])

    assert write(ledger, place(ledger, {"host": host(2)})) == rollouts[:2]
    assert place(ledger, {"host": host(2)}) == []


def test_a_task_with_an_image_waits_for_docker_and_holds_nobody_up():
    ledger, (needy, plain) = running(2)
    write(ledger, [(needy, e.EnvRequested(sandbox=1, kind="docker")), (plain, e.EnvRequested(sandbox=1))])

    assert write(ledger, place(ledger, {"small": host(9)})) == [plain]
    assert place(ledger, {"small": host(9), "big": host(1, "docker")}) == [(needy, e.EnvPlaced(sandbox=1, host="big"))]


def test_a_saved_ledger_is_the_same_ledger():
    ledger, rollouts = running(3)
    write(ledger, [(rollout, e.EnvRequested(sandbox=1)) for rollout in rollouts])
    write(ledger, [*place(ledger, {"host": host(1)}), ("", e.CancelRequested(run="run"))])

    assert Ledger.model_validate_json(ledger.model_dump_json()) == ledger
