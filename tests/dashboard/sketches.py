"""Runs that are only their requests, slots and results, and a reader of pages that needs no browser."""

import asyncio
import html
import http.client
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urlsplit

from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import Spent
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect, run_log
from tests.builders import request, task
from tests.services.cli import wait_until


def post(megaflow, run, *outgoing):
    """To the run's own log. In a thread, since Playwright holds this one's event loop."""

    async def send():
        settings = Settings(home=megaflow.home)
        async with connect(settings, run_log(settings, run)) as deployment:
            await deployment.stream.send([deployment.stream.outgoing(*it) for it in outgoing])

    with ThreadPoolExecutor() as thread:
        thread.submit(asyncio.run, send()).result()


def sketch(megaflow, run, outcomes, retry=0):
    """Each task has a list, for each sample a reward, a cause with its error, "running" or "waiting". Returns ids."""
    outgoing, ids = [], {}
    for name, samples in outcomes.items():
        for sample, outcome in enumerate(samples):
            asked = request(run=run, task=task(name), sample=sample, retry=retry)
            ids[name, sample] = asked.rollout_id
            outgoing += [(topic, asked.rollout_id, data) for topic, data in _life(asked, outcome)]
    post(megaflow, run, *outgoing)
    return ids


def _life(asked, outcome):
    yield topics.requests("default"), asked
    if outcome != "waiting":
        yield topics.SLOTS, e.SlotTaken(queue="default", offset=0, position=0, number=0, limit=8, run=asked.run)
    if isinstance(outcome, str):
        return
    if isinstance(outcome, tuple):
        end = {"status": "failed", "reward": None, "stop_reason": None, "cause": outcome[0], "error": outcome[1]}
    else:
        end = {"status": "graded", "reward": outcome, "stop_reason": "finished", "cause": None, "error": None}
    end |= asked.model_dump(include={"run", "group", "sample", "retry"})
    end |= {"rollout_id": asked.rollout_id, "task": asked.task.name, "trajectory": "-", "trajectory_sha256": "-"}
    spent = Spent(token_cost=0.25, sandbox_seconds=1, sandbox_cost=0)
    yield topics.RESULTS, e.TrajectoryStored(**end, steps=2, spent=spent)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    html: str

    @property
    def text(self):
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", self.html)).split())

    @property
    def rollouts(self):
        return re.findall(r'href="/rollouts/(\w+)"', self.html)


def get(url, path="/", form=None, **headers):
    """On a loaded machine a page may run out of time, and a browser would ask again too."""
    return wait_until(lambda: (answer := get_once(url, path, form, **headers)).status != 503 and answer)


def get_once(url, path="/", form=None, **headers):
    """It follows no redirect."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=90)
    headers |= {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
    try:
        connection.request("POST" if form else "GET", path, form, headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def showing(url, words, path="/"):
    return wait_until(lambda: words in (answer := get(url, path)).text and "Indexing" not in answer.text and answer)
