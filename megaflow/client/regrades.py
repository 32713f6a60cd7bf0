"""The requests of a run that grades stored work again: another run's, or the patches of a predictions file."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from megaflow.domain.rollout import agents
from megaflow.domain.rollout.state import RolloutState
from megaflow.infra.blobs import Blobs
from megaflow.infra.spool import Content
from megaflow.producers.forks import is_regradable, stopped, with_own_checkpoints
from megaflow.producers.submitter import copying
from megaflow.schemas import events as e
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.files import Stored
from megaflow.schemas.repositories import Grading
from megaflow.schemas.rollouts import PREDICTION, Origin, Recipe, StopReason, Work
from megaflow.schemas.topics import work_folder
from megaflow.tasksets import Loaded

MISSING = "tasks with no prediction"


class Regrade:
    """It has copies of the work in its own folder, so pruning the first run takes nothing that it needs."""

    def __init__(self, run: str, blobs: Blobs, grading: Grading | None, sandbox: SandboxKind | None) -> None:
        self.requests: list[e.RolloutRequested] = []
        self.archives: dict[str, dict[str, Callable[[], Content | None]]] = defaultdict(dict)
        self.before: dict[str, float | None] = {}
        """The reward of each rollout that is graded again."""
        self.images: dict[str, str | None] = {}
        """The image that each of them ran in."""
        self.left_out: dict[str, list[str]] = defaultdict(list)
        """Names, by what they are."""
        self._blobs = blobs
        self._fields: dict[str, Any] = {"run": run, "sandbox": sandbox} | ({"grading": grading} if grading else {})

    def add_rollout(self, parent: RolloutState, tasks: Mapping[str, Loaded] | None) -> None:
        """With `tasks`, it is graded as the one of its task's name."""
        task = parent.request.task
        loaded = tasks.get(task.name) if tasks else Loaded(task, f"the rollout {parent.id}", {})
        if loaded is None:
            self.left_out["rollouts whose task is not among --tasks"].append(parent.id)
        elif not is_regradable(parent):
            self.left_out["rollouts whose agent did not get to its end"].append(parent.id)
        elif task.stages or loaded.task.stages:
            self.left_out["rollouts of tasks with several steps, which cannot be regraded"].append(parent.id)
        else:
            request = self._request(
                loaded, parent.request.model_dump(include={*Recipe.model_fields, "group", "sample"})
            )
            origin, sources = with_own_checkpoints(stopped(parent, loaded.task), request.run)
            self.archives[task.name] |= {copy: copying(self._blobs, key) for copy, key in sources.items()}
            work = origin.work and self._copy(request, origin.work)
            self._add(request, origin.model_copy(update={"work": work}))
            self.images[parent.id] = parent.opened.image if parent.opened else None
            self.before[parent.id] = parent.ending.reward if isinstance(parent.ending, e.RolloutGraded) else None

    def add_predictions(self, patches: Mapping[str, bytes], tasks: Mapping[str, Loaded]) -> None:
        self.left_out["predictions for no given task"] = [name for name in patches if name not in tasks]
        self.left_out[MISSING] = [name for name in tasks if name not in patches]
        for name, loaded in tasks.items():
            if name in patches:
                self._add_prediction(patches[name], loaded)

    def _add_prediction(self, patch: bytes, loaded: Loaded) -> None:
        if not loaded.task.repository:
            raise BadInput(f"{loaded.source}: the task {loaded.name!r} has no repository, so it takes no patch")
        request, digest = self._request(loaded, {"agent": "nop"}), hashlib.sha256(patch).hexdigest()[:20]
        origin = Origin(
            rollout=PREDICTION + digest,
            steps=[],
            stop_reason=StopReason.FINISHED,
            submitted=bool(patch),
            work=Work(patch=self._keep(request, f"{digest}.patch", lambda: patch)),
            is_forfeit=not patch,
        )
        self._add(request, origin)

    def _request(self, loaded: Loaded, fields: Mapping[str, Any]) -> e.RolloutRequested:
        with as_bad_input():
            request = e.RolloutRequested(**{**fields, **self._fields}, task=loaded.task)
        if loaded.task.lacks_lists:
            raise BadInput(f"{loaded.source} lacks FAIL_TO_PASS or PASS_TO_PASS: `megaflow tasks check` derives them")
        if objection := agents.objection(request):
            raise BadInput(objection)
        self.archives[loaded.name] |= loaded.archives
        return request

    def _add(self, request: e.RolloutRequested, origin: Origin) -> None:
        self.requests.append(request.model_copy(update={"origin": origin}))

    def _copy(self, request: e.RolloutRequested, work: Work) -> Work:
        copies = {
            part: self._keep(request, stored.key.rpartition("/")[2], self._copying_work(stored.key))
            for part, stored in (("patch", work.patch), ("artifacts", work.artifacts))
            if stored
        }
        return work.model_copy(update=copies)

    def _keep(self, request: e.RolloutRequested, name: str, make: Callable[[], Content]) -> Stored:
        key = f"{work_folder(request.run, request.rollout_id)}/{name}"
        self.archives[request.task.name][key] = make
        return Stored(key=key, location=self._blobs.locate(key))

    def _copying_work(self, key: str) -> Callable[[], Content]:
        copy = copying(self._blobs, key)

        def make() -> Content:
            if (data := copy()) is None:
                raise BadInput(f"{self._blobs.locate(key)} is missing, so that work cannot be graded again")
            return data

        return make
