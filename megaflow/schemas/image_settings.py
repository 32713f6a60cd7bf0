"""The settings for getting, keeping and sharing images."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from megaflow.schemas.base import Section
from megaflow.schemas.boot_settings import Origin
from megaflow.schemas.folders import expand, machine_cache

_HOST = r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?(:[0-9]{1,5})?"


class RegistrySettings(Section):
    username: str | None = Field(default=None, min_length=1)
    """Goes with `password` or `password_variable`."""
    password: SecretStr | None = Field(default=None, min_length=1)
    """The password itself."""
    password_variable: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable of the host's environment that holds the password."""
    acr_instance: str | None = Field(default=None, min_length=1)
    """The id of an ACR instance, whose tokens the host gets with its own Alibaba Cloud credentials."""
    acr_region: str | None = Field(default=None, pattern=r"^[a-z0-9-]+$")
    """Defaults to the one in the registry's name."""
    acr_endpoint: Origin | None = None
    """In place of the region's own address for ACR's API."""

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        ways = [self.password, self.password_variable, self.acr_instance]
        if sum(way is not None for way in ways) != 1 or bool(self.username) == bool(self.acr_instance):
            raise ValueError("needs username with one of password and password_variable, or else acr_instance alone")
        return self


class ImageSettings(Section):
    store: Annotated[Path, AfterValidator(expand)] = Field(default_factory=lambda: machine_cache("image-store"))
    """Where a host keeps the images of `local` sandboxes. Defaults to megaflow/image-store in ~/.cache, or for root in
    /var/cache."""
    disk_budget_mb: int | None = Field(default=None, ge=1)
    """What the images that a host fetched may take together. Defaults to half of the disk that is free or theirs."""
    concurrent_pulls: int = Field(default=8, ge=1, le=256)
    """The most pulls and builds at once in one host process."""
    build_memory_mb: int = Field(default=4096, ge=128)
    """What one build of a Dockerfile for `local` sandboxes may use."""
    build_repository: str | None = Field(default=None, max_length=200, pattern=rf"^{_HOST}(/[a-z0-9][a-z0-9._-]*)+$")
    """Where Docker hosts share what they build from Dockerfiles, such as registry.example.com/team/builds."""
    registries: dict[Annotated[str, Field(pattern=rf"^{_HOST}$")], RegistrySettings] = {}
    """Logins by registry host. They win over Docker's own."""
