"""Times as other people write them, in their events and on the command line."""

import re
from datetime import UTC, datetime, timedelta

DATE = re.compile(r"\d{4}-\d\d-\d\d")
AGE = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)([smhdw])")
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}


def moment(text: str) -> datetime | None:
    """RFC 3339, in UTC. A time with no offset is in UTC already, and a date is its midnight."""
    try:
        given = datetime.fromisoformat(text.upper()) if DATE.match(text) else None
        return given and given.replace(tzinfo=given.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def ago(age: str, now: datetime) -> datetime | None:
    """`age` is such as 10m or 1h30m."""
    if not age or AGE.sub("", age):
        return None
    try:
        return now - timedelta(seconds=sum(float(count) * UNIT_SECONDS[unit] for count, unit in AGE.findall(age)))
    except OverflowError:
        return None
