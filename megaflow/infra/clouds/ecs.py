"""Instances from Alibaba Cloud's ECS."""

import asyncio
import hashlib
import json
import math
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from importlib import import_module
from typing import Literal, Self, TypeVar

import structlog

from megaflow.infra.clouds import OutOfStock, Throttled
from megaflow.infra.clouds.alibaba import Answer, ApiRefusal, Sdk
from megaflow.schemas.alibaba_settings import AlibabaSettings
from megaflow.schemas.errors import BadInput, MegaFlowError, Outage
from megaflow.schemas.machines import Instance, Offer, Order

DEPLOYMENT, ORDER, MODE = "megaflow-deployment", "megaflow-order", "megaflow-mode"

MAX_IDS = 100
MAX_METRICS = 21
MAX_USER_DATA = 32 * 1024
SHORTEST_LEASE = 32 * 60
"""ECS wants half an hour, by its own clock."""
LISTED_WITHIN = 60
"""Seconds that a new instance is given to appear in listings. Alibaba names no bound."""
STARTS_WITHIN = 300
"""An instance that cannot be deleted after this long is not worth holding up other releases for."""
AT_ONCE = 4
"""Calls of one listing, release or extension. Fewer than the SDK has threads, so a launch never waits for them."""

STATES: dict[str, Literal["pending", "running"]] = {"Pending": "pending", "Starting": "pending", "Running": "running"}

CONFLICT = "InvalidOperation.Conflict"
"""It passes, unlike the others of its family."""
DENIED = "OperationDenied"
"""Alone, it has many meanings, among them a zone that is closed or sold out."""

# Each of these stands for the codes that begin with it.
NO_STOCK = (
    *("OperationDenied.NoStock", "OperationDenied.Zone", "ResourceNotAvailable"),
    *("QuotaExceed", "SecurityGroupInstanceLimitExceed", "InvalidVSwitchId.IpNotEnough"),
    *("Zone.NotOnSale", "Zone.NotOpen", "InvalidInstanceType.ZoneNotSupported", "InstanceType.Offline"),
    *("InvalidResourceType.NotSupported", "InvalidOperation.PublicIpAddressNoStock"),
    *("CategoryNotSupported", "InvalidDiskCategory.NotSupported", "InvalidInstanceType.NotSupportDiskCategory"),
    *("OperationDenied.PaygNotAvailable", "InvalidAccount.NotSupportSpot"),
    *("InvalidSystemDiskCategory.ValueNotSupported", "InvalidDiskCategory.ZoneNotSupported"),
    *("OperationDenied.CloudSSDNotSupported", "OperationDenied.FlavorNotSupported", "ImageNotSupportInstanceType"),
    *("InvalidInstanceType.ValueNotSupported", "LackResource"),
)
PASSING = (
    *("IncorrectInstanceStatus", "IncorrectVSwitchStatus", "OperationConflict", "OperationDenied.CreatingConflict"),
    *("IdempotentProcessing", "LastTokenProcessing", "SignatureNonceUsed", "NodeControllerUnavailable", CONFLICT),
)
GONE = ("InvalidInstanceId.NotFound", "InvalidInstanceIds.NotFound", "NoSuchResource")
LOCKED = ("InstanceLocked", "InvalidOperation.", "DependencyViolation", "ChargeTypeViolation")

Item = TypeVar("Item")
Result = TypeVar("Result")

log = structlog.get_logger()


class ExpectedRefusal(Exception):
    """A refusal that the caller said it would handle. Its text is the code."""


class EcsCloud:
    def __init__(
        self, alibaba: AlibabaSettings, label: str, user_data: Callable[[Order], str], disks_gb: Mapping[str, int]
    ) -> None:
        self._alibaba, self._label, self._user_data, self._disks_gb = alibaba, label, user_data, disks_gb
        self._sdk = Sdk(alibaba.region, "aliyunsdkecs")
        self._in_doubt: dict[str, float] = {}
        """Orders that launched earlier, with the time at which we began to look for their instances."""
        self._unlisted: dict[str, float] = {}
        """Instances that we launched and have not seen yet, with the time of the launch."""

    async def __aenter__(self) -> Self:
        await self._sdk.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._sdk.__aexit__()

    async def launch(self, order: Order) -> list[str]:
        # ECS does not say how long it remembers a token, so an old order is first looked for by its tag.
        is_old = order.release_at < time.time() + SHORTEST_LEASE
        if is_old and (found := await self._tagged({ORDER: order.token})):
            return self._settled(order, found)

        try:
            answer = await self._call("RunInstances", "IdempotentParameterMismatch", **self._parameters(order))
            ids = sorted(answer["InstanceIdSets"]["InstanceIdSet"])
        except ExpectedRefusal:
            ids = self._settled(order, await self._tagged({ORDER: order.token}))
        self._unlisted |= dict.fromkeys(ids, time.monotonic())
        return ids

    async def instances(self) -> list[Instance]:
        # DescribeInstances can filter by tag, but then stops at 1,000 instances without a word.
        return await self._described(await self._tagged({}))

    async def extend(self, instances: Sequence[str], release_at: float) -> None:
        async def put_off(instance: Instance) -> None:
            parameters = {"InstanceId": instance.id, "AutoReleaseTime": _release_time(release_at)}
            try:
                await self._call("ModifyInstanceAutoReleaseTime", *GONE, *LOCKED, **parameters)
            except ExpectedRefusal as code:
                if str(code) not in GONE:
                    log.warning("ECS will not put off an instance's release", instance=instance.id, cause=str(code))

        # The most urgent go first, so that a pass which throttling cuts short starves none.
        due = [instance for instance in await self._described(instances) if (instance.release_at or 0) < release_at]
        await _each(put_off, sorted(due, key=lambda instance: instance.release_at or math.inf))

    async def release(self, instances: Sequence[str]) -> None:
        """ECS cannot delete an instance that is still starting. That is an `Outage`, once the others are deleted."""
        ours = await self._described(instances)
        held = {instance.id: "it has not started" for instance in ours if instance.state == "pending"}
        for refusals in await _each(self._delete, _batches([it.id for it in ours if it.id not in held], MAX_IDS)):
            held |= refusals

        young = {instance.id for instance in ours if instance.created > time.time() - STARTS_WITHIN}
        if starting := (held.keys() & young) | (self._unlisted.keys() & instances):
            raise Outage(f"ECS cannot release {len(starting)} of the instances until they have started")
        for instance, cause in held.items():
            log.warning("ECS will not release an instance", instance=instance, cause=cause)

    async def report(self, figures: Mapping[str, float]) -> None:
        if not self._alibaba.send_metrics:
            return
        shared = {"GroupId": "0", "Type": "0", "Dimensions": json.dumps({"deployment": self._label})}
        metrics = [
            shared | {"MetricName": f"megaflow_{name}", "Values": json.dumps({"value": value})}
            for name, value in figures.items()
        ]
        await _each(self._put_metrics, _batches(metrics, MAX_METRICS))

    def _parameters(self, order: Order) -> dict[str, object]:
        alibaba, offer = self._alibaba, order.offer
        if offer.zone not in alibaba.vswitches:
            raise BadInput(f"fleet.alibaba.vswitches: there is none for the zone {offer.zone}")
        if len(user_data := self._user_data(order).encode()) > MAX_USER_DATA:
            raise BadInput(f"an instance's user data takes {len(user_data)} bytes, and ECS allows {MAX_USER_DATA}")

        return {
            # Tokens are the whole account's, and another deployment may number its orders as we do.
            "ClientToken": hashlib.sha256(f"{self._label}/{order.token}".encode()).hexdigest(),
            "Amount": order.amount,
            "MinAmount": 1,
            "InstanceType": offer.instance_type,
            "InstanceChargeType": "PostPaid",
            "SpotStrategy": "SpotAsPriceGo" if offer.is_spot else "NoSpot",
            "AutoReleaseTime": _release_time(order.release_at),
            "Tags": self._tags({ORDER: order.token, MODE: order.mode}),
            "InstanceName": f"megaflow-{self._label}",
            "ImageId": alibaba.image_id,
            "SystemDiskCategory": alibaba.disk_category,
            "SystemDiskSize": str(self._disks_gb[offer.instance_type]),
            "ZoneId": offer.zone,
            "VSwitchId": alibaba.vswitches[offer.zone],
            "SecurityGroupId": alibaba.security_group,
            "InternetMaxBandwidthOut": alibaba.public_mbps,
            "RamRoleName": alibaba.ram_role,
            "HttpTokens": "required",
            "UserData": b64encode(user_data).decode(),
        }

    def _settled(self, order: Order, found: list[str]) -> list[str]:
        """What an earlier call launched. Fewer than were ordered is believed only once listings have caught up."""
        since = self._in_doubt.setdefault(order.token, time.monotonic())
        if len(found) < order.amount and time.monotonic() - since < LISTED_WITHIN:
            raise Outage(f"ECS has taken the order {order.token}, and lists {len(found)} of its instances so far")
        del self._in_doubt[order.token]
        return found

    def _tags(self, more: Mapping[str, str]) -> list[dict[str, str]]:
        return [{"Key": key, "Value": value} for key, value in {DEPLOYMENT: self._label, **more}.items()]

    async def _tagged(self, more: Mapping[str, str]) -> list[str]:
        pages = await self._pages("ListTagResources", ResourceType="instance", Tags=self._tags(more))
        return sorted({row["ResourceId"] for page in pages for row in page["TagResources"]["TagResource"]})

    async def _described(self, ids: Iterable[str]) -> list[Instance]:
        """Those that exist and are ours."""

        async def describe(batch: list[str]) -> list[Answer]:
            pages = await self._pages("DescribeInstances", InstanceIds=json.dumps(batch), MaxResults=MAX_IDS)
            return [row for page in pages for row in page["Instances"]["Instance"]]

        rows = [row for some in await _each(describe, _batches(sorted(set(ids)), MAX_IDS)) for row in some]
        ours = {row["InstanceId"]: _instance(row) for row in rows if _tags_of(row).get(DEPLOYMENT) == self._label}
        recently = time.monotonic() - LISTED_WITHIN
        self._unlisted = {key: at for key, at in self._unlisted.items() if key not in ours and at > recently}
        return list(ours.values())

    async def _delete(self, ids: list[str]) -> dict[str, str]:
        """One instance can fail a whole call, which is then halved until it stands alone. Return why each stays."""
        expected = *GONE, *LOCKED, "IncorrectInstanceStatus"
        try:
            await self._call("DeleteInstances", *expected, InstanceIds=ids, Force=True)
        except ExpectedRefusal as code:
            if half := len(ids) // 2:
                return await self._delete(ids[:half]) | await self._delete(ids[half:])
            return {} if str(code) in GONE else {ids[0]: str(code)}
        return {}

    async def _call(self, action: str, *expected: str, **parameters: object) -> Answer:
        request = getattr(import_module(f"aliyunsdkecs.request.v20140526.{action}Request"), f"{action}Request")()
        if user_data := parameters.pop("UserData", None):
            request.add_body_params("UserData", user_data)  # too long for an address
        for name, value in parameters.items():
            getattr(request, f"set_{name}")(value)
        try:
            return await self._sdk.send(request, self._alibaba.endpoint)
        except ApiRefusal as refusal:
            if refusal.code.startswith(expected) and refusal.code != CONFLICT:
                raise ExpectedRefusal(refusal.code) from None
            raise _error(refusal, is_launch=action == "RunInstances") from None

    async def _pages(self, action: str, **parameters: object) -> list[Answer]:
        pages = [await self._call(action, **parameters)]
        while token := pages[-1].get("NextToken"):
            pages.append(await self._call(action, **parameters, NextToken=token))
        return pages

    async def _put_metrics(self, metrics: list[dict[str, str]]) -> None:
        endpoint = self._alibaba.metrics_endpoint or f"https://metrics.{self._alibaba.region}.aliyuncs.com"
        query = {f"MetricList.{n}.{key}": value for n, metric in enumerate(metrics, 1) for key, value in metric.items()}
        try:
            answer = await self._sdk.call("Cms", "2019-01-01", "PutCustomMetric", query, endpoint)
            if (code := str(answer.get("Code"))) != "200":  # CloudMonitor also refuses inside a 200
                raise ApiRefusal("PutCustomMetric", int(code) if code.isdigit() else 400, code, answer.get("Message"))
        except ApiRefusal as refusal:
            raise _error(refusal) from None


def _error(refusal: ApiRefusal, is_launch: bool = False) -> MegaFlowError:
    if refusal.is_throttling:
        return Throttled(str(refusal))
    if refusal.is_failure or refusal.code.startswith(PASSING):
        return Outage(str(refusal))
    if is_launch and (refusal.code == DENIED or refusal.code.startswith(NO_STOCK)):
        return OutOfStock(str(refusal))
    return BadInput(str(refusal))


def _release_time(wanted: float) -> str:
    """ECS drops the seconds, so they are rounded up here."""
    minutes = math.ceil(max(wanted, time.time() + SHORTEST_LEASE) / 60)
    return f"{datetime.fromtimestamp(60 * minutes, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _tags_of(row: Answer) -> dict[str, str]:
    return {tag["TagKey"]: tag.get("TagValue", "") for tag in row.get("Tags", {}).get("Tag", [])}


def _instance(row: Answer) -> Instance:
    tags, release = _tags_of(row), row.get("AutoReleaseTime")
    return Instance(
        id=row["InstanceId"],
        token=tags.get(ORDER, ""),
        offer=Offer(instance_type=row["InstanceType"], zone=row["ZoneId"], is_spot=row["SpotStrategy"] != "NoSpot"),
        mode="ephemeral" if tags.get(MODE) == "ephemeral" else "persistent",
        state=STATES.get(row["Status"], "stopped"),
        created=datetime.fromisoformat(row["CreationTime"]).timestamp(),
        release_at=datetime.fromisoformat(release).timestamp() if release else None,
    )


def _batches(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


async def _each(call: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result]:
    """A few at a time, in order. The first error stops the rest."""
    waiting, results = iter(items), []

    async def work() -> None:
        for item in waiting:
            results.append(await call(item))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(work())
    except* MegaFlowError as errors:
        raise errors.exceptions[0] from None
    return results
