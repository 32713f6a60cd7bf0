"""What the tables of task.toml and of a compose file share: keys in any case, and refusals by name."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    field_validator,
    model_validator,
)

from megaflow.schemas import files

SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?) *([kmgt])i?b?", re.IGNORECASE)
MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


def folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def refused(reason: str, *harmless: object) -> BeforeValidator:
    """For a key that MegaFlow cannot honour. With a `harmless` value it asks for nothing."""

    def check(value: object) -> None:
        if folded(value) not in harmless:
            raise ValueError(reason)

    return BeforeValidator(check)


def unsupported(features: str, *harmless: object) -> BeforeValidator:
    return refused(f"{features} are not supported", *harmless)


def _megabytes(value: object) -> int:
    if not (match := SIZE.fullmatch(str(value).strip())):
        raise ValueError('give a size with its unit, such as "2G" or "512M"')
    return int(float(match[1]) * MEGABYTES[match[2].lower()])


def _absolute(path: str) -> str:
    if path and not path.startswith("/"):
        raise ValueError("must be an absolute path, such as /app")
    return path


Size = Annotated[int, BeforeValidator(_megabytes)]
Workdir = Annotated[str, AfterValidator(_absolute)]
User = Annotated[files.User, BeforeValidator(lambda it: str(it) if isinstance(it, int) else it)]


class CaselessSection(BaseModel):
    """Each format says in `__pydantic_extra__` what it makes of a key that it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        kept: dict[str, Any] = {}
        for key, value in table.items():
            if key.lower() in kept:
                raise ValueError(f"{key.lower()} is given twice")
            kept[key.lower()] = value
        return {key: value for key, value in kept.items() if value is not None}

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_stray_boolean(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value
