"""The protocol of an API that clients call a model in: bytes in and bytes out, with no I/O."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from megaflow.infra.engines import ModelError
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.models import Prompt, Reply, Sampling
from megaflow.schemas.rollouts import Cause, StopReason

STATUSES: dict[Cause | StopReason, int] = {
    Cause.MODEL_NOT_FOUND: 404,
    Cause.MODEL_UNAUTHORIZED: 502,
    Cause.MODEL_UNAVAILABLE: 503,
}


class ClientRequest(NamedTuple):
    """A client's request."""

    model: str
    prompt: Prompt
    asked: Sampling
    is_streamed: bool = False
    streams_usage: bool = True


class BadRequest(MegaFlowError):
    """The request is itself at fault, so no model is asked."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


Problem = BadRequest | ModelError


class Api(Protocol):
    keep_alive: bytes
    """A frame that clients skip, even before the first real one."""

    def read(self, body: bytes, headers: Mapping[str, str]) -> ClientRequest:
        """Raise `BadRequest`, naming the wrong field. Headers are looked up in lower case."""

    def response(self, ask: ClientRequest, reply: Reply) -> bytes: ...

    def frames(self, ask: ClientRequest, reply: Reply) -> list[bytes]:
        """The whole stream, as server-sent events."""

    def error(self, problem: Problem) -> bytes:
        """The body that goes with `status_of(problem)`."""

    def error_frame(self, problem: Problem) -> bytes:
        """The last frame of a stream whose headers have gone out."""


def status_of(problem: Problem) -> int:
    if isinstance(problem, BadRequest):
        return problem.status
    return 429 if problem.is_busy else STATUSES.get(problem.cause, 400)


def is_overflow(problem: Problem) -> bool:
    return isinstance(problem, ModelError) and problem.cause == StopReason.CONTEXT_OVERFLOW


def message_of(problem: Problem) -> str:
    # Clients search the text, and would take the endpoint's words about its key to be about their own token.
    if isinstance(problem, ModelError) and problem.cause == Cause.MODEL_UNAUTHORIZED:
        return "the model's endpoint refused the gateway's own credentials; the fault is not in this request"
    return str(problem)
