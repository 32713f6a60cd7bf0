import pytest
from prometheus_client import CollectorRegistry, generate_latest

from megaflow.bus import Record
from megaflow.consumers.environment.scheduler import Scheduler
from megaflow.consumers.roster import Roster
from megaflow.projections import metrics_gauges as gauges
from megaflow.projections.deployment_state import DeadLetters
from megaflow.projections.metrics import MAX_MODELS, Counters, Names
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.schemas.models import Usage
from megaflow.schemas.settings import Settings, host_and_port
from megaflow.wiring.deployment import connect
from megaflow.wiring.settings import load_settings
from tests.builders import reply, request
from tests.services.prometheus import promtool, samples


def answer(seconds=1, **usage):
    return e.ModelResponded(attempt=1, step=1, reply=reply(usage=Usage(**usage)), seconds=seconds)


@pytest.mark.prometheus
def test_no_names_or_causes_add_series_past_the_limit():
    registry = CollectorRegistry()
    counters = Counters(registry, Names(["policy"], MAX_MODELS))

    def series_after(numbers):
        for number in numbers:
            name = f'new "{number}"\n\\'
            counters.hear(name, answer(prompt_tokens=1))
            counters.hear(name, e.EnvLost(sandbox=1, cause=name))
            counters.hear(name, e.TrajectoryStored.model_construct(status="failed", cause=name, stop_reason=name))
            counters.hear_call(name, e.Fault(cause=name))
        return len(samples(generate_latest(registry).decode()))

    assert series_after(range(100)) == series_after(range(100, 1000))

    counters.hear("policy", answer(prompt_tokens=7))
    value = registry.get_sample_value
    assert value("megaflow_tokens_total", {"model": "policy", "kind": "prompt"}) == 7
    assert value("megaflow_tokens_total", {"model": "other", "kind": "prompt"}) == 1000 - MAX_MODELS
    assert value("megaflow_sandboxes_lost_total", {"cause": "other"}) == 1000
    promtool("check", "metrics", text=generate_latest(registry).decode())


def test_an_endpoints_absurd_figures_spoil_no_counter():
    registry = CollectorRegistry()
    counters = Counters(registry, Names([], MAX_MODELS))

    counters.hear("model", answer(-1, prompt_tokens=-5, completion_tokens=10**400, cost=1e300))
    counters.hear("model", answer(2, prompt_tokens=3, cost=0.5))

    value = registry.get_sample_value
    assert value("megaflow_phase_seconds_sum", {"phase": "model", "model": "model"}) == 2
    assert value("megaflow_tokens_total", {"model": "model", "kind": "prompt"}) == 3
    assert value("megaflow_spent_dollars_total", {"item": "tokens"}) == 0.5


async def test_queues_past_the_limit_add_up_as_other(tmp_path):
    settings, names = Settings(home=tmp_path), [f"queue-{number}" for number in range(gauges.MAX_QUEUES + 9)]
    async with connect(settings, queues=names) as deployment:
        stream = deployment.stream
        await stream.send([stream.outgoing(topics.requests(name), "rollout", request()) for name in names])
        scheduler = Scheduler(stream, deployment.blobs, Roster(stream, "worker"), settings)
        readings = await gauges.of_queues(scheduler, Names(["default"], gauges.MAX_QUEUES))

    (depth,) = (it for it in gauges.families(readings) if it.name == "megaflow_queue_depth")
    depths = {it.labels["queue"]: it.value for it in depth.samples}
    assert (len(depths), depths["default"], depths["other"]) == (gauges.MAX_QUEUES + 2, 0, 9)


async def test_a_message_rejected_twice_is_one_dead_letter_until_it_is_sent_again(tmp_path):
    async with connect(Settings(home=tmp_path)) as deployment:
        stream, letters = deployment.stream, DeadLetters(deployment.stream)
        for offset in (0, 1, 0):
            await stream.reject(Record(topics.SLOTS, 0, offset, "", b"junk"), "it is junk")
        assert await gauges.of_dead_letters(letters) == [("dead_letters", "", 2)]

        first, *_ = [event.subject async for event in stream.history(topics.DEAD_LETTERS)]
        await stream.post(topics.DEAD_LETTERS, first, e.MessageResent())
        assert await gauges.of_dead_letters(letters) == [("dead_letters", "", 1)]
        assert await gauges.lag(stream, topics.DEAD_LETTERS, {0: 1}) == [("consumer_lag", topics.DEAD_LETTERS, 3)]


@pytest.mark.parametrize(
    ("given", "meant"), [(9700, ("127.0.0.1", 9700)), ("0.0.0.0:1", ("0.0.0.0", 1)), ("[::1]:2", ("::1", 2))]
)
def test_the_port_is_on_loopback_unless_an_address_is_given(given, meant):
    assert host_and_port(Settings(metrics=given).metrics) == meant


@pytest.mark.parametrize("given", [True, -1, 65536, ":9700", "localhost", "http://localhost:9700", "9" * 5000])
def test_what_is_no_port_is_refused(given):
    with pytest.raises(BadInput, match=r"metrics.*must be a port"):
        load_settings({"metrics": given})
