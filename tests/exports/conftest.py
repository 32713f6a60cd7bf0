"""A home whose rollouts are put straight into the log and the blob store, so that a test can choose how each ended."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from megaflow.cli import app
from megaflow.domain.rollout.fold import apply, start
from megaflow.domain.rollout.trajectory import result_of, trajectory_of
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.files import Stored
from megaflow.schemas.rollouts import Origin, PastStep, Work
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests.builders import event, reply, request, task

WORD = PastStep(time="", reply=reply(content="Done.", usage={"prompt_tokens": 10, "completion_tokens": 3}))


class Home:
    def __init__(self, folder):
        self.folder = folder
        self.settings = Settings(home=folder / "home")

    def add(self, name="task", reward=1.0, stop_reason="finished", error=None, steps=(WORD,), **more):
        """With no reward and no error, it stays waiting. `patch` is bytes, and the rest is the request's."""
        patch, problem = more.pop("patch", None), more.pop("problem", None)
        asked = request(task=task(name), origin=Origin(rollout="earlier", steps=steps), **more)
        graded = reward is not None and e.RolloutGraded(reward=reward, stop_reason=stop_reason)
        ending = e.RolloutFailed(cause="verifier_broken", detail=error) if error else graded
        asyncio.run(self._store(asked, ending, patch, problem))
        return asked.rollout_id

    async def _store(self, asked, ending, patch, problem):
        async with connect(self.settings) as deployment:
            stream, blobs, rollout_id = deployment.stream, deployment.blobs, asked.rollout_id
            await stream.post(topics.requests(topics.DEFAULT_QUEUE), rollout_id, asked)
            if not ending:
                return
            events = [event(it, rollout_id) for it in (e.RolloutAdmitted(slot=0, request=asked), ending)]
            rollout = start(events[0])
            for it in events:
                apply(rollout, it)
                await stream.post(topics.ROLLOUTS, rollout_id, it.data)
            rollout.work = Work(problem=problem)
            if patch is not None:
                rollout.work = Work(patch=Stored(key=f"{topics.work_folder(asked.run, rollout_id)}/some.patch"))
                await blobs.put(rollout.work.patch.key, patch)
            key, trajectory = topics.trajectory_key(asked.run, rollout_id), trajectory_of(rollout).encode()
            await blobs.put(key, trajectory)
            await stream.post(topics.RESULTS, rollout_id, result_of(rollout, blobs.locate(key), trajectory))

    async def lose_first_events(self):
        async with connect(self.settings) as deployment:
            for partition, span in (await deployment.stream.spans(topics.ROLLOUTS)).items():
                await deployment.stream.bus.truncate(topics.ROLLOUTS, partition, min(1, span.end))

    def trajectory(self, rollout_id):
        return self.settings.home / topics.trajectory_key("run", rollout_id)

    def try_export(self, form, output, *flags):
        words = ["export", "run", "--format", form, "-o", output, "--home", self.settings.home, *flags]
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    def export(self, form, output, *flags):
        done = self.try_export(form, output, "--json", *flags)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)

    def refusal(self, form, output, *flags):
        done = self.try_export(form, output, *flags)
        assert (done.exit_code, done.stdout) == (2, "")
        return done.stderr


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Logs would otherwise go on to the runner's stream, which is closed after each command.
    monkeypatch.setattr("megaflow.cli.launch.configure_logs", lambda *_: None)
    return Home(tmp_path)
