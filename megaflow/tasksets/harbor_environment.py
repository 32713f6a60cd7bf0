"""A Harbor task's sandbox and sidecars, from a table of task.toml and the folder that defines them."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megaflow.schemas.containers import Sidecar
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import USUAL_STORAGE_MB, Environment
from megaflow.tasksets import dockerignore, folders, harbor_compose, harbor_startup
from megaflow.tasksets.bundles import Bundler, FileEntry
from megaflow.tasksets.folders import child
from megaflow.tasksets.harbor_compose import MAIN, Build, Main, Service
from megaflow.tasksets.harbor_config import EnvironmentSection
from megaflow.tasksets.harbor_startup import SetupStep
from megaflow.tasksets.harbor_yaml import Document

COMPOSE_FILE = "docker-compose.yaml"
OTHER_COMPOSE_FILES = ("docker-compose.yml", "compose.yaml", "compose.yml")
HEAD_BYTES = 2**20


@dataclass
class Definition:
    """A folder that says how to make a sandbox: environment/, or the tests/ of a separate verifier."""

    task: Path
    folder: Path
    section: EnvironmentSection
    bundler: Bundler
    holds_tests: bool = False
    main: Service = field(init=False, default_factory=Main)
    _others: dict[str, Service] = field(init=False, default_factory=dict)
    _compose: Document | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if path := child(self.folder, COMPOSE_FILE):
            limits = Environment(**self.section.limits)
            harbors = {"CPUS": f"{limits.cpus:g}", "MEMORY": f"{limits.memory_mb}M"}
            harbors |= {"PREBUILT_IMAGE_NAME": self.section.docker_image} if self.section.docker_image else {}
            self._compose, self._others = harbor_compose.read(path, self.task, self.section.env | harbors)
            self.main = self._others.pop(MAIN)
            return
        for name in OTHER_COMPOSE_FILES:  # Harbor takes these for data, and some tasks are about mending one.
            if (path := child(self.folder, name)) and re.search(rf"(?m)^[ \t]+{MAIN}:", self._head(path)):
                raise BadInput(f"{path}: Harbor reads only {COMPOSE_FILE}; rename it")

    def environment(
        self,
        *,
        network: bool,
        user: str | None = None,
        files: Sequence[FileEntry] = (),
        setup_steps: Sequence[SetupStep] = (),
    ) -> Environment:
        """`files` join the working folder, and `setup_steps` follow the container's own start."""
        section, main = self.section, self.main
        image, build = self._image()
        is_loose = not (self.holds_tests or self._compose or child(self.folder, "Dockerfile"))
        loose = folders.entries(self.folder, self.task) if is_loose and os.path.lexists(self.folder) else []
        entries = folders.overlaid(loose, files)
        own_check = section.healthcheck.check if section.healthcheck else None
        setup, healthcheck = harbor_startup.as_setup([self._program(user), main.check, own_check, *setup_steps])
        return Environment(
            image=image,
            build=build,
            build_timeout=section.build_timeout_sec,
            files=self.bundler.bundle(entries, str(self.folder)) if entries else None,
            workdir=section.workdir or main.working_dir or None,
            variables=main.environment | section.env,
            network=network,
            user=user or main.user,
            setup=setup,
            healthcheck=healthcheck,
            sidecars=[self._sidecar(name, service) for name, service in self._others.items()],
            is_1024_stated=section.limits.get("storage_mb") == USUAL_STORAGE_MB,
            **section.limits | main.limits,
        )

    def _image(self) -> tuple[str | None, Files | None]:
        prebuilt = self.section.docker_image.strip()
        if self.main.build and not prebuilt:
            return None, self._context(MAIN, self.main.build)
        if child(self.folder, "Dockerfile") and not prebuilt:
            return None, self._context(MAIN, Build())
        # Beside `build`, `image` is only a name for what is built.
        return (None if self.main.build else self.main.image) or prebuilt or None, None

    def _program(self, user: str | None) -> str | None:
        main = self.main
        entrypoint = main.entrypoint
        if entrypoint is None and (dockerfile := self._dockerfile(main.build or Build())):
            entrypoint = harbor_startup.entrypoint_of(self._head(dockerfile))
        program = harbor_startup.in_the_background(entrypoint or [], main.command)
        if program and user not in (None, main.user, "root", "0"):
            words = shlex.join(entrypoint or main.command or [])
            raise BadInput(f"{self.folder}: the container starts {words}, and that is not supported with agent.user")
        return program

    def _sidecar(self, name: str, service: Service) -> Sidecar:
        return Sidecar(
            name=name,
            image=None if service.build else service.image,
            build=self._context(name, service.build) if service.build else None,
            entrypoint=service.entrypoint,
            command=service.command,
            variables=service.environment,
            workdir=service.working_dir or None,
            user=service.user,
            healthcheck=service.check,
            **service.limits,
        )

    def _dockerfile(self, build: Build) -> Path | None:
        if "\0" in build.context + build.dockerfile:
            return None
        path = self.folder / build.context / build.dockerfile
        is_inside = Path(os.path.realpath(path.parent)).is_relative_to(self.task.resolve())
        return child(path.parent, path.name) if is_inside else None

    def _context(self, name: str, build: Build) -> Files:
        context, dockerfile = self.folder / build.context, self._dockerfile(build)
        if not (dockerfile and folders.resolve_inside(dockerfile, self.task).is_file()):
            cause = f"the task's folder has no file {Path(build.context, build.dockerfile)}"
            where = ["services", name, "build"]
            raise self._compose.refusal(where, cause) if self._compose else BadInput(f"{self.folder}: {cause}")

        entries = folders.entries(context, self.task, dockerignore.read(context, dockerfile, self.task))
        if self.holds_tests:
            entries = list(map(folders.runnable, entries))
        if dockerfile.parent == context and dockerfile.name.lower() == "dockerfile":
            entries = [replace(it, name="Dockerfile") if it.name == dockerfile.name else it for it in entries]
        else:
            entries = folders.overlaid(entries, [FileEntry("Dockerfile", dockerfile.absolute())])
        return self.bundler.bundle(entries, str(context))

    def _head(self, path: Path) -> str:
        if not folders.resolve_inside(path, self.task).is_file():
            return ""
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(HEAD_BYTES)
