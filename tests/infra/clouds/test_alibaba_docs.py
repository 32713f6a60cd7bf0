"""The settings and the policy in docs/reference/alibaba.md, against what the fleet really asks of the cloud."""

import json
import re
import time
import tomllib
from pathlib import Path

import pytest

from megaflow.schemas.errors import BadInput
from megaflow.schemas.machines import Offer, Order
from megaflow.schemas.settings import Settings
from megaflow.wiring.clouds import open_cloud

PAGE = (Path(__file__).parents[3] / "docs/reference/alibaba.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def example(fake_ecs, **more):
    table = tomllib.loads(blocks("toml")[0])
    table["fleet"]["alibaba"] |= {"endpoint": fake_ecs.url, "metrics_endpoint": fake_ecs.url, "send_metrics": True}
    # The firewall's script is only written here, so none of the page's addresses is looked up.
    return Settings(**table, **more)


def order():
    offer = Offer(instance_type="ecs.c8a.2xlarge", zone="cn-hangzhou-j")
    return Order(token="first", offer=offer, amount=2, release_at=time.time() + 3600)


async def test_example_settings_work_and_the_policy_allows_just_the_calls_made(fake_ecs):
    async with open_cloud(example(fake_ecs), "label") as cloud:
        ids = await cloud.launch(order())
        await cloud.report({"instances": len(await cloud.instances())})
        await cloud.extend(ids, time.time() + 7200)
        await cloud.release(ids)

    fleet_policy, _ = map(json.loads, blocks("json"))
    allowed = [action.split(":") for statement in fleet_policy["Statement"] for action in statement["Action"]]
    assert {name for service, name in allowed if service in ("ecs", "cms")} == {name for name, _ in fake_ecs.calls}
    [condition] = [statement["Condition"] for statement in fleet_policy["Statement"] if "Condition" in statement]
    [key] = condition["StringLike"]
    assert fake_ecs.launched[0].tags[key.removeprefix("acs:ResourceTag/")] == "label"


@pytest.mark.parametrize(("budget_mb", "disk_gb"), [(None, 220), (50_000, 169), (1928 * 1024, 2048)])
async def test_the_disk_has_the_size_that_the_page_gives(fake_ecs, budget_mb, disk_gb):
    async with open_cloud(example(fake_ecs, images={"disk_budget_mb": budget_mb}), "label") as cloud:
        await cloud.launch(order())

    assert [call["SystemDisk.Size"] for name, call in fake_ecs.calls if name == "RunInstances"] == [str(disk_gb)]


async def test_a_disk_that_ecs_would_refuse_stops_the_fleet_at_its_start(fake_ecs):
    with pytest.raises(BadInput, match=r"ecs\.c8a\.2xlarge would need a disk of 2049 GB"):
        async with open_cloud(example(fake_ecs, images={"disk_budget_mb": 1928 * 1024 + 1}), "label"):
            pass
