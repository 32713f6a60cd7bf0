"""How templates write figures, times and others' text. An unknown value is a dash."""

import time
from datetime import UTC, datetime

from markupsafe import Markup

from megaflow.schemas.text import ESCAPES, spell_out_controls

UNKNOWN = "\N{EN DASH}"


def text(value: object) -> str:
    """Without terminal escapes, and with other control characters spelt out."""
    bare = ESCAPES.sub("", "" if value is None else str(value)).replace("\r\n", "\n").replace("\r", "\n")
    return spell_out_controls(bare)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    seconds = max(seconds, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} m {rest:02} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} m" if hours < 48 else f"{hours // 24:,} d {hours % 24} h"


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return f"${amount:,.4f}" if 0 < amount < 1 else f"${amount:,.2f}"


def number(value: float | None, places: int = 0) -> str:
    return UNKNOWN if value is None else f"{value:,.{places}f}"


def reward(value: float | None) -> str:
    return number(value, 3)


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def clock(moment: float | str | None, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    """`moment` is a Unix time, or an event's."""
    return UNKNOWN if moment is None else datetime.fromtimestamp(_unix(moment), UTC).strftime(pattern)


def roughly(seconds: float) -> str:
    return " ".join(duration(seconds).split()[: 4 if seconds >= 3600 else 2])


def ago(moment: float | str | None) -> str:
    if moment is None:
        return UNKNOWN
    passed = time.time() - _unix(moment)
    words = "just now" if passed < 10 else f"{roughly(passed)} ago"
    return Markup('<time title="{}">{}</time>').format(clock(moment), words)


def _unix(moment: float | str) -> float:
    return datetime.fromisoformat(moment).timestamp() if isinstance(moment, str) else moment


FILTERS = {it.__name__: it for it in (text, duration, dollars, number, reward, percent, clock, roughly, ago)}
