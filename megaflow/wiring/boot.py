"""What an instance is told in order to become a host of this deployment. None of it is secret."""

import json
import re
from pathlib import Path

from pydantic import BaseModel, SecretStr
from pydantic_core import to_jsonable_python

from megaflow.infra.clouds.firewall import firewall_script
from megaflow.infra.clouds.ram_role import METADATA_VARIABLE, ROLE_VARIABLE
from megaflow.infra.clouds.user_data import FOLDER, boot_script
from megaflow.schemas.errors import BadInput
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings
from megaflow.schemas.folders import expand
from megaflow.schemas.machines import Offer, Order
from megaflow.schemas.networks import Destination
from megaflow.schemas.settings import Settings

CARRIED = (
    "bus",
    "blobs",
    "sandbox",
    "default_image",
    "image_mirrors",
    "image_repository",
    "drain_timeout",
    "log_format",
)
CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")
CA_FILE = "kafka-ca.pem"


def host_variables(settings: Settings, order: Order) -> dict[str, str]:
    """All but MEGAFLOW_HOST__INSTANCE. A setting that holds a secret is left out whole."""
    fleet = fleet_of(settings)
    values: dict[str, object] = {name: getattr(settings, name) for name in CARRIED}
    sections = {"kafka": settings.kafka, "s3": settings.s3, "images": settings.images}
    for section, table in {**sections, "host": _host(settings, order)}.items():
        values |= {f"{section}__{name}": value for name, value in table if not _holds_secret(value)}
    values |= _on_ecs(settings) if fleet.cloud == "ecs" else _on_this_machine(settings)

    plain = to_jsonable_python(values, exclude_none=True)
    return {
        f"MEGAFLOW_{name.upper()}": value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in sorted(plain.items())
        if value is not None
    }


def user_data(settings: Settings, order: Order) -> str:
    """A bash script, the same each time for the same settings and order."""
    alibaba = fleet_of(settings).alibaba
    if not alibaba:
        raise BadInput("instances on ECS need the settings under [fleet.alibaba]")
    variables = host_variables(settings, order)
    variables |= {ROLE_VARIABLE: alibaba.ram_role, METADATA_VARIABLE: settings.boot.metadata_url}
    files = {"firewall": firewall_of(settings)}
    if settings.kafka.ca_file:
        files[CA_FILE] = _certificates(settings.kafka.ca_file)
    return boot_script(variables, files, settings.boot, settings.drain_timeout)


def firewall_of(settings: Settings) -> str:
    from megaflow.bus.kafka.address import servers_of

    opened = [Destination.parse(text) for text in settings.host.open_networks]
    return firewall_script(servers_of(settings.bus) if settings.bus else [], settings.boot, opened)


def refuse_unjoinable(settings: Settings) -> None:
    """Raise now, before anything is rented, what a launch would raise."""
    fleet = fleet_of(settings)
    if fleet.cloud == "ecs":
        for kind in fleet.types:
            offer = Offer(instance_type=kind, zone=fleet.zones[0])
            user_data(settings, Order(token="check", offer=offer, amount=1, release_at=0))


def fleet_of(settings: Settings) -> FleetSettings:
    if not settings.fleet:
        raise BadInput("a fleet worker needs a cloud and types of instance: set them under [fleet] in megaflow.toml")
    return settings.fleet


def _host(settings: Settings, order: Order) -> HostSettings:
    fleet = fleet_of(settings)
    kind = fleet.types.get(order.offer.instance_type)
    if not kind:
        raise BadInput(f"fleet.types does not list {order.offer.instance_type!r}")
    size = kind.model_dump(include={"cpus", "memory_mb", "disk_mb"})
    return settings.host.model_copy(
        update={**size, "price": fleet.price_of(order.offer), "mode": order.mode, "instance": None}
    )


def _on_this_machine(settings: Settings) -> dict[str, object]:
    blobs = settings.blobs
    return {
        "home": settings.home,
        "scaffolds_dir": settings.scaffolds_dir,
        "sandboxes_dir": settings.sandboxes_dir,
        "blobs": expand(Path(blobs)) if blobs and "://" not in blobs else blobs,
    }


def _on_ecs(settings: Settings) -> dict[str, object]:
    if objection := _objection(settings):
        raise BadInput(f"instances on ECS could not join: {objection}")
    alibaba = fleet_of(settings).alibaba
    return {
        "sandbox": "docker",  # Or a host whose engine is down would start local sandboxes, outside the firewall.
        "images__store": None,
        "s3__region": settings.s3.region or (alibaba and alibaba.region),
        "kafka__ca_file": settings.kafka.ca_file and f"{FOLDER}/{CA_FILE}",
    }


def _objection(settings: Settings) -> str | None:
    kafka = settings.kafka
    if not settings.bus:
        return "the embedded log is a file on this machine, so set bus to kafka://host:port"
    if not (settings.blobs or "").startswith("s3://"):
        return "the blobs are in a folder on this machine, so set blobs to s3://bucket/prefix"
    if not settings.s3.endpoint:
        return "their RAM role opens only OSS, so set s3.endpoint to its address"
    if "@" in f"{settings.bus}{settings.blobs}{settings.s3.endpoint}":
        return "bus, blobs and s3.endpoint go into their user data, and must hold no credentials"
    if (kafka.username or kafka.password) and not kafka.password_secret:
        return "they are given no password, so put Kafka's in KMS and name it in kafka.password_secret"
    if kafka.cert_file or kafka.key_file:
        return "they are given no private key, so use SASL and kafka.password_secret in place of kafka.cert_file"
    if locked := [name for name, login in settings.images.registries.items() if not login.acr_instance]:
        return f"they are given no password, so images.registries can have only acr_instance for {locked[0]}"
    if settings.sandbox == "local":
        return "the firewall does not hold local sandboxes, so set sandbox to docker"
    return None


def _holds_secret(value: object) -> bool:
    if isinstance(value, BaseModel | dict):
        return any(map(_holds_secret, dict(value).values()))
    return isinstance(value, SecretStr)


def _certificates(path: Path) -> str:
    """Only those, because such a file may hold a private key too."""
    try:
        found = CERTIFICATE.findall(path.read_text(errors="replace"))
    except OSError as error:
        raise BadInput(f"cannot load kafka.ca_file ({path}): {error.strerror}") from error
    if not found:
        raise BadInput(f"kafka.ca_file ({path}) holds no certificate")
    return "\n".join(found)
