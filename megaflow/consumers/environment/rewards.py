"""Reading the reward file that a verifier wrote."""

import math

from pydantic import TypeAdapter, ValidationError

from megaflow.infra.sandboxes import Capture
from megaflow.infra.spool import CHUNK_BYTES, Content
from megaflow.schemas.errors import explain
from megaflow.schemas.rollouts import Cause

MAX_REWARD_BYTES = 16 * 2**20
LONGEST_VERDICT = 40
WRITES_JSON = (b"reward.json", b"rewardkit", b"reward-kit")
"""Harbor's Reward Kit writes that file for tests that never name it."""

# Only bash's own commands, since the agent may have replaced any program. A NUL ends the reading, and is no number.
READ_REWARD = """
for name in ${mf_first-} reward.json reward.txt; do
    [[ -f /logs/verifier/$name ]] || continue
    printf %s: $name
    while IFS= read -r -d '' -n 65536 text; do printf %s "$text"; ((${#text} == 65536)) || { text='?'; break; }; done \\
        < /logs/verifier/$name
    printf %s "$text"
    break
done 2>/dev/null
"""

_number: TypeAdapter[float] = TypeAdapter(float)
_numbers: TypeAdapter[float | dict[str, float | None] | None] = TypeAdapter(float | dict[str, float | None] | None)


class NoReward(Exception):
    """Why the verifier's run gave no reward. With no `cause`, the agent's work may have brought that about."""

    def __init__(self, problem: str, cause: Cause | None = None) -> None:
        super().__init__(problem)
        self.cause = cause


def reading_script(tests: Content | None) -> str:
    """The tests run the agent's code, which must not outrank their reward.txt with a reward.json of its own."""
    is_text_only = tests is not None and _names(tests, b"reward.txt") and not _names(tests, *WRITES_JSON)
    return f"mf_first={'reward.txt' if is_text_only else ''}{READ_REWARD}"


def _names(tests: Content, *words: bytes) -> bool:
    overlap = max(map(len, words))
    parts = (tests[start : start + CHUNK_BYTES + overlap] for start in range(0, len(tests), CHUNK_BYTES))
    return any(word in part for part in parts for word in words)


def parse_reward(reading: Capture) -> tuple[float, dict[str, float]]:
    """The reward, and every number that the file names.

    A verifier that trips over the agent's work leaves its file missing, empty or cut short, or works out a NaN. One
    that writes `true` or `0,75` has reached a verdict in the wrong form, which must not be taken for a 0.
    """
    name, _, text = reading.data.decode(errors="replace").partition(":")
    if name not in ("reward.json", "reward.txt"):
        raise NoReward("the verifier wrote neither reward.json nor reward.txt in /logs/verifier")
    if not reading.is_whole:
        raise NoReward(f"the verifier's {name} is over {MAX_REWARD_BYTES >> 20} MiB", Cause.VERIFIER_BROKEN)

    text = text.removeprefix("\ufeff").strip()
    holds = f"the verifier's {name} holds {text[:80]!r}"
    try:
        value = _numbers.validate_json(text) if name == "reward.json" else _number.validate_python(text)
    except ValidationError as error:
        is_unfinished = not text or _is_debris(name, text, error)
        why = explain(error) if name == "reward.json" else "write a number, such as 1 or 0.75"
        raise NoReward(
            f"{holds}, which is no reward: {why}", None if is_unfinished else Cause.VERIFIER_BROKEN
        ) from None

    named = value if isinstance(value, dict) else {"reward": value}
    if "reward" not in named and len(named) > 1:
        raise NoReward(
            "the verifier's reward.json must hold one number, or name one of them 'reward'", Cause.VERIFIER_BROKEN
        )
    finite = {key: number for key, number in named.items() if number is not None and math.isfinite(number)}
    chosen = "reward" if "reward" in named else next(iter(named), "")
    if chosen not in finite:
        raise NoReward(f"{holds}, which is no finite reward")
    return finite[chosen], finite if isinstance(value, dict) else {}


def _is_debris(name: str, text: str, error: ValidationError) -> bool:
    """What a scorer that crashed leaves where its number should be: a gap, or its error message.

    Lines before the number may be what the agent's code printed, when the scorer's output is sent to the file.
    """
    if name == "reward.json":
        if "\n" in text and "trailing characters" in error.errors()[0]["msg"]:
            return True
        return any(words in error.errors()[0]["msg"] for words in ("EOF while parsing", "expected value"))
    return len(text) > LONGEST_VERDICT or "\n" in text
