"""The workers' own API, which carries a `Call` to a gateway and its `Answer` or `ModelError` back."""

from pydantic_core import to_json

from megaflow.infra.apis import BadRequest, Problem
from megaflow.infra.engines import ModelError
from megaflow.schemas.base import Data
from megaflow.schemas.models import Answer, Reply
from megaflow.schemas.rollouts import Cause, StopReason

KEEP_ALIVE = b"\n"
"""JSON may start with any white space."""


class CallFailure(Data):
    cause: Cause | StopReason
    detail: str
    retry_after: float = 0
    is_busy: bool = False


class CallOutcome(Data):
    """The body alone says how a call went, because the status goes out with the first keep-alive."""

    reply: Reply | None = None
    seconds: float = 0
    stalled: float = 0
    error: CallFailure | None = None


def write_error(problem: Problem) -> bytes:
    if isinstance(problem, BadRequest):
        problem = ModelError(Cause.MODEL_UNAUTHORIZED if problem.status == 401 else Cause.MODEL_REJECTED, str(problem))
    error = CallFailure(
        cause=problem.cause, detail=str(problem), retry_after=problem.retry_after, is_busy=problem.is_busy
    )
    return to_json({"error": error})


def read_answer(body: bytes | bytearray) -> Answer:
    """Raise the `ModelError` that it holds, or `ValueError` if it is not a gateway's whole answer."""
    outcome = CallOutcome.model_validate_json(body)
    if error := outcome.error:
        raise ModelError(error.cause, error.detail, error.retry_after, error.is_busy)
    if outcome.reply is None:
        raise ValueError("it has neither a reply nor an error")
    return Answer(reply=outcome.reply, seconds=outcome.seconds, stalled=outcome.stalled)
