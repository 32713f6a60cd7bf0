"""A model call, tried until there is an answer or our patience ends."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import structlog
import tenacity

from megaflow.bus.stream import Stream
from megaflow.domain.rollout.prompts import StepPrompt, program_prompt
from megaflow.domain.rollout.steps import Step, calls_of, with_new_ids
from megaflow.domain.tokens.sequences import as_delta, sequence
from megaflow.infra.engines import ModelError, Models
from megaflow.infra.engines.failures import FILTERED
from megaflow.schemas import events as e
from megaflow.schemas.models import Answer, Call, Context
from megaflow.schemas.rollouts import MISCONFIGURED, Cause, Request, StopReason
from megaflow.schemas.topics import SLOTS

FIRST_PATIENCE = 30.0
"""For a rollout with no step to lose, on a model that has never answered: most likely its address is wrong."""
MISCONFIGURED_WAIT = 10.0
FEWEST_TRIES = 3
"""A worker that was frozen has used up its patience without trying."""

log = structlog.get_logger()

_backoff = tenacity.wait_exponential_jitter(multiplier=0.25, max=8, jitter=0.25)


class Caller:
    def __init__(self, models: Models, stream: Stream, patience: float) -> None:
        self.on_event: Callable[[str, e.Fault], None] | None = None
        """Told the model with each try that fails, since only the last becomes an event."""
        self._models = models
        self._stream = stream
        self._patience = patience
        self._has_answered: set[str] = set()
        self._runs_with_second_turn: set[str] = set()
        """Those in which the server has answered a program's call that holds an earlier reply."""

    async def call(
        self, request: Request, next_prompt: StepPrompt, steps: Sequence[Step], ask: e.ModelRequested
    ) -> e.ModelResponded | e.ModelFailed:
        """A wrong key or name pauses the run, and the rollout is held for a while so that a fix loses none of it."""
        call = _call(request, next_prompt, steps)
        try:
            try:
                answer = await self._answer(request.run, call, ask.step)
            except ModelError as error:
                if error.cause != Cause.MODEL_REJECTED:
                    raise
                if steps and FILTERED.search(str(error)):  # The task passed the filter, so the policy set it off.
                    raise ModelError(StopReason.CALL_REFUSED, str(error)) from None
                if not await self._takes_honest_calls(request, call, steps):
                    raise
                answer = await self._answer_or_blame(request.run, call, ask.step)
        except ModelError as error:
            return e.ModelFailed(attempt=ask.attempt, step=ask.step, cause=error.cause, detail=str(error))

        self._has_answered.add(call.model)
        if steps and steps[0].query and _holds_reply(call.prompt.messages):
            self._runs_with_second_turn.add(request.run)
        used = {it.id for step in steps if step.reply for it in step.reply.tool_calls}
        reply = with_new_ids(answer.reply, used, ask.step)
        if reply.tokens:
            tokens = as_delta(reply.tokens, calls_of(steps, call.model), next_prompt.follows)
            reply = reply.model_copy(update={"tokens": tokens})
        return e.ModelResponded(
            attempt=ask.attempt, step=ask.step, reply=reply, seconds=answer.seconds, stalled=answer.stalled
        )

    async def _answer(self, run: str, call: Call, step: int) -> Answer:
        try:
            return await self._models.answer(call)  # Bare, since a retryer costs time and memory for each call.
        except ModelError as error:
            return await self._try_again(run, call, step, error)

    async def _takes_honest_calls(self, request: Request, refused: Call, steps: Sequence[Step]) -> bool:
        """A policy can call its program's endpoint, and would erase a bad episode with a call that is refused.

        It had no part in the program's first call, so that is sent again. This says nothing of how the program writes
        replies back, which a server may refuse in every rollout, so one such call must have been answered too.
        """
        if not (steps and (first := steps[0].query)):
            return False
        has_second_turn = request.run in self._runs_with_second_turn or any(
            step.query and _holds_reply(step.query.messages) for step in steps
        )
        if _holds_reply(refused.prompt.messages) and not has_second_turn:
            return False
        control = _call(request, program_prompt(steps, first, request.token_in), steps)
        try:
            await self._answer(request.run, control, len(steps) + 1)
        except ModelError:
            return False
        return True

    async def _answer_or_blame(self, run: str, call: Call, step: int) -> Answer:
        """The first refusal may have been a fault of the server's that has passed."""
        try:
            return await self._answer(run, call, step)
        except ModelError as error:
            if error.cause == Cause.MODEL_REJECTED:
                raise ModelError(StopReason.CALL_REFUSED, str(error)) from None
            raise

    async def _try_again(self, run: str, call: Call, step: int, first_error: ModelError) -> Answer:
        clock = asyncio.get_running_loop().time
        first_failure = clock()
        has_paused = False

        def is_hopeless(state: tenacity.RetryCallState) -> bool:
            is_proven = step > 1 or call.model in self._has_answered
            patience = self._patience if is_proven else min(self._patience, FIRST_PATIENCE)
            return state.attempt_number >= FEWEST_TRIES and clock() - first_failure >= patience

        retry = tenacity.retry_if_exception(_may_pass)
        async for attempt in tenacity.AsyncRetrying(retry=retry, wait=_wait, stop=is_hopeless, reraise=True):
            with attempt:
                try:
                    if attempt.retry_state.attempt_number == 1:
                        raise first_error
                    answer = await self._models.answer(call)
                except ModelError as error:
                    self._note(call.model, error, error is first_error)
                    if error.cause in MISCONFIGURED and not has_paused:
                        await self._stream.post(SLOTS, run, e.RunPaused(run=run, cause=error.cause, detail=str(error)))
                        has_paused = True
                    raise
        return answer

    def _note(self, model: str, error: ModelError, is_first: bool) -> None:
        if self.on_event:
            self.on_event(model, e.Fault(cause=error.cause))
        if error.cause == Cause.MODEL_UNAVAILABLE:
            if error.is_busy:  # Then its address is right.
                self._has_answered.add(model)
            (log.warning if is_first else log.debug)("retrying a model call", cause=str(error))


def _call(request: Request, next_prompt: StepPrompt, steps: Sequence[Step]) -> Call:
    context = None
    if request.token_in and next_prompt.follows:
        calls = calls_of(steps, request.model or "")
        if calls[next_prompt.follows - 1]:
            context = Context.model_construct(ids=sequence(calls, next_prompt.follows), messages=next_prompt.followed)
    return Call(
        model=request.model or "",
        prompt=next_prompt.prompt,
        asked=next_prompt.asked,
        sampling=request.sampling,
        rollout=request.rollout_id,
        token_in=request.token_in,
        context=context,
        needs_cost=request.max_cost is not None,
    )


def _holds_reply(messages: Iterable[dict[str, Any]]) -> bool:
    return any(it.get("role") == "assistant" for it in messages)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, ModelError) and (error.cause == Cause.MODEL_UNAVAILABLE or error.cause in MISCONFIGURED)


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ModelError)
    return MISCONFIGURED_WAIT if error.cause in MISCONFIGURED else max(_backoff(state), min(error.retry_after, 120))
