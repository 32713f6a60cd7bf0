"""The bridge, given events in the shapes that Alibaba's manuals show."""

import asyncio
import json
import time
from urllib.parse import urlencode

import aiohttp
import pytest
from aiohttp import web

from megaflow.infra.apis.server import listening
from megaflow.producers.cloud_events import MAX_BODY_BYTES, PATH, add_bridge
from megaflow.schemas.events import InstanceChanged, InstanceWarned
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import INSTANCES
from megaflow.wiring.deployment import connect

TOKEN = "open-sesame"
MOMENT = 1_700_000_000.25
CHANGE, WARNING = "Instance:StateChange", "Instance:PreemptibleInstanceInterruption"
ARN = "acs:ecs:cn-hangzhou:1234:instance/i-one"
WARNED = {"instanceId": "i-one", "action": "delete"}


def changed(state):
    return {"resourceId": "i-one", "resourceType": "ALIYUN::ECS::Instance", "state": state}


def bare(name, content, when="20231115T061320.250+0800"):
    return {"ver": "1.0", "product": "ECS", "resourceId": ARN, "name": name, "eventTime": when, "content": content}


def subscribed(name, content):
    alert = {"alertStatus": "TRIGGERED", "source": "SYS_EVENT", "arn": ARN, "timestamp": 1_700_000_000_250}
    alert |= {"eventName": name, "eventContentMap": content, "eventRawContent": json.dumps(content)}
    return {"userInfo": {"userId": "1234"}, "batchId": "batch", "alert": alert, "time": 1_700_000_009_000}


def bridged(name, content):
    envelope = {"specversion": "1.0", "id": "event", "source": "acs.ecs", "subject": ARN}
    return envelope | {"type": f"ecs:{name}", "time": "2023-11-15T06:13:20.25+08:00", "data": content}


def as_form(event):
    return urlencode({name: json.dumps(it) if isinstance(it, dict) else it for name, it in event.items()})


FORMS = [(bare, json.dumps), (bare, as_form), (subscribed, json.dumps), (subscribed, as_form), (bridged, json.dumps)]


class Bridge:
    def __init__(self, stream, session, url):
        self.stream, self._session, self._url = stream, session, url

    async def post(self, body, token=TOKEN, **headers):
        query = {} if token is None else {"token": token}
        async with self._session.post(self._url, data=body, params=query, headers=headers) as response:
            self.text = await response.text()
            return response.status

    async def stored(self):
        return [(event.subject, event.data) async for event in self.stream.history(INSTANCES)]


@pytest.fixture
async def bridge(tmp_path):
    async with connect(Settings(home=tmp_path)) as deployment, aiohttp.ClientSession() as session:
        app = web.Application()
        add_bridge(app, deployment.stream, TOKEN)
        async with listening(app, "127.0.0.1", 0) as port:
            yield Bridge(deployment.stream, session, f"http://127.0.0.1:{port}{PATH}")


@pytest.mark.parametrize(("wrap", "encode"), FORMS)
async def test_each_form_gives_the_same_events(bridge, wrap, encode):
    for state in ("Created", "Starting", "Running", "Stopping", "Stopped", "Deleted"):
        assert await bridge.post(encode(wrap(CHANGE, changed(state)))) == 200
    assert await bridge.post(encode(wrap(WARNING, WARNED))) == 200

    states = ["pending", "pending", "running", "stopped", "stopped", "gone"]
    assert await bridge.stored() == [
        *(("i-one", InstanceChanged(state=state)) for state in states),
        ("i-one", InstanceWarned(deadline=MOMENT + 300)),
    ]


@pytest.mark.parametrize("when", [None, "29990101T000000.000+0800"])
async def test_a_warning_never_promises_more_than_five_minutes(bridge, when):
    before = time.time()
    await bridge.post(json.dumps(bare(WARNING, WARNED, when)))

    ((_, warning),) = await bridge.stored()
    assert before + 300 <= warning.deadline <= time.time() + 300


async def test_only_the_token_lets_an_event_in(bridge):
    body, header = json.dumps(bridged(WARNING, WARNED)), "x-eventbridge-signature-token"
    for wrong in (None, "", TOKEN[:-1], TOKEN + "x", "é"):
        assert await bridge.post(body, wrong) == 401
    assert await bridge.post(body, None, **{header: "guess"}) == 401
    assert await bridge.stored() == []

    assert await bridge.post(body, None, **{header: TOKEN}) == 200
    assert len(await bridge.stored()) == 1


async def test_other_events_are_accepted_so_that_they_are_not_sent_again(bridge):
    assert await bridge.post(json.dumps(subscribed("Disk:Stalled", {"diskId": "d-one"}))) == 200
    assert await bridge.post(json.dumps(bare(CHANGE, changed("Hibernating")))) == 200
    assert await bridge.stored() == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "name"),
        (b"\xff\xfe=\x00", "name"),
        (b'{"name": ', "Invalid JSON"),
        (b'{"alert": ' + b"[" * 100_000, "Invalid JSON"),
        (b"alert=%7B", "alert"),
        (json.dumps(bare(WARNING, {})), "instanceId"),
        (json.dumps(bare(WARNING, {"instanceId": "../i-one"})), "instanceId"),
        (json.dumps(bare(WARNING, WARNED, "yesterday")), "eventTime"),
        (json.dumps(bare(CHANGE, changed(["Running"]))), "state"),
    ],
    ids=range(9),
)
async def test_a_bad_body_is_refused_with_its_cause(bridge, body, cause):
    assert await bridge.post(body) == 400
    assert cause in bridge.text
    assert await bridge.stored() == []


async def test_a_body_past_the_limit_is_refused(bridge):
    body = json.dumps(bare(WARNING, WARNED))

    assert await bridge.post(body.ljust(MAX_BODY_BYTES + 1)) == 413
    assert await bridge.post(body.ljust(MAX_BODY_BYTES - 1)) == 200


async def test_the_answer_waits_until_the_event_is_stored(bridge, monkeypatch):
    publish, asked, back = bridge.stream.bus.publish, asyncio.Event(), asyncio.Event()

    async def stalled(messages):
        asked.set()
        await back.wait()
        return await publish(messages)

    monkeypatch.setattr(bridge.stream.bus, "publish", stalled)
    posting = asyncio.create_task(bridge.post(json.dumps(bare(WARNING, WARNED))))
    await asked.wait()
    assert await bridge.post("", "wrong") == 401  # A later request has been answered, and this one has not.
    assert not posting.done()

    back.set()
    assert await posting == 200
    assert len(await bridge.stored()) == 1
