"""SWE-bench and the sets in its format, which differ in where a row's image, commands and log reader come from."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, field_validator

from megaflow.schemas.tasks import Task
from megaflow.tasksets import patches
from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.rows import DataSet, required_columns
from megaflow.tasksets.swebench import multilingual, repositories, scripts
from megaflow.tasksets.swebench.instances import SweBenchRow, Text, reader_named
from megaflow.tasksets.swebench.scripts import Commands


class Classic(SweBenchRow):
    """SWE-bench, SWE-bench Multilingual and SWE-Gym have the same columns, and no repository in common."""

    version: str | float
    test_cmds: object = None
    eval_script: object = None
    log_parser: object = None

    @field_validator("version", mode="before")
    @classmethod
    def _is_given(cls, version: object) -> object:
        if type(version) not in (str, int, float):
            raise ValueError('must look like "4.2"')
        return version

    @field_validator("test_cmds", "eval_script", "log_parser")
    @classmethod
    def _is_not_passed_over(cls, cell: object) -> None:
        if cell:
            raise ValueError("a row's own tests need both log_parser and test_cmds or eval_script")

    def task(self, bundler: Bundler) -> Task:
        repo = self.repo.lower()
        if repo in multilingual.READERS:
            script = scripts.plain(self, *multilingual.commands(repo, str(self.version).strip().removesuffix(".0")))
            reader = reader_named(multilingual.READERS[repo], self.instance_id)
            return self.to_task(self.image_in("swebench"), script, reader, bundler)
        commands = repositories.commands(repo, self.version)
        image = self.image_in("xingyaoww", "_s_") if repo in repositories.SWE_GYM else self.image_in("swebench")
        return self.to_task(image, scripts.in_conda(self, commands), commands.reader, bundler)


class Scripted(SweBenchRow):
    """Since swebench 5, a row brings its own script."""

    eval_script: Text
    log_parser: Text
    eval_type: str | None = None

    @field_validator("eval_type")
    @classmethod
    def _needs_passes(cls, kind: str | None) -> str | None:
        if kind not in (None, "", "pass_and_fail"):
            raise ValueError(f"{kind[:40]!r}, as in SWE-bench Multimodal, is not supported")
        return kind

    def task(self, bundler: Bundler) -> Task:
        reader = reader_named(self.log_parser, self.instance_id)
        reader = "pytest_spaced" if reader == "pytest_v2" else reader
        return self.to_task(self.image_in("swebench"), scripts.given(self.eval_script), reader, bundler)


class InstallConfig(BaseModel):
    test_cmd: Text
    log_parser: Text
    install: patches.Unicode | None = None
    eval_commands: list[patches.Unicode] | None = None
    base_image_name: str | None = None

    @field_validator("base_image_name")
    @classmethod
    def _is_first_edition(cls, name: str | None) -> None:
        if name:
            raise ValueError("rows of SWE-rebench V2 are not supported")


class Rebench(SweBenchRow):
    install_config: Annotated[InstallConfig, BeforeValidator(patches.from_json)]

    def task(self, bundler: Bundler) -> Task:
        config = self.install_config
        commands = Commands(config.test_cmd, config.install or "", tuple(config.eval_commands or ()))
        reader = reader_named(config.log_parser, self.instance_id)
        return self.to_task(self.image_in("swerebench"), scripts.in_conda(self, commands), reader, bundler)


class Live(SweBenchRow):
    test_cmds: patches.TestNames
    log_parser: Text

    @field_validator("log_parser")
    @classmethod
    def _is_a_name(cls, parser: str) -> str:
        if not re.fullmatch(r"\w+", parser):
            raise ValueError("code, as in SWE-bench-Live's MultiLang and Windows sets, is not supported: give a name")
        return parser

    @field_validator("test_cmds", mode="before")
    @classmethod
    def _may_be_one(cls, cell: object) -> object:
        return [cell] if isinstance(cell, str) and not re.match(r"""\s*\[\s*["'\]]""", cell) else cell

    @field_validator("test_cmds")
    @classmethod
    def _runs_something(cls, commands: list[str]) -> list[str]:
        if not "".join(commands).strip():
            raise ValueError("must not be empty")
        return commands

    def task(self, bundler: Bundler) -> Task:
        reader = reader_named(self.log_parser, self.instance_id)
        return self.to_task(self.image_in("starryzhang"), scripts.plain(self, [], self.test_cmds), reader, bundler)


def _data_set(name: str, model: type[Classic | Scripted | Rebench | Live]) -> DataSet:
    def build(columns: Mapping[str, object], bundler: Bundler) -> Task:
        return model.model_validate(columns).task(bundler)

    return DataSet(name, required_columns(model), build)


DATA_SETS = [
    _data_set("SWE-bench with scripts", Scripted),
    _data_set("SWE-bench-Live", Live),
    _data_set("SWE-rebench", Rebench),
    _data_set("SWE-bench, SWE-bench Multilingual or SWE-Gym", Classic),
]
"""A row may have the columns of several, and then the first is meant."""
