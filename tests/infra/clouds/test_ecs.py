"""The real SDK against a fake of ECS."""

import asyncio
import logging
import socket
import sys
import time
import traceback
from contextlib import AsyncExitStack

import pytest
from pydantic import ValidationError
from structlog.testing import capture_logs

from megaflow.infra.clouds import OutOfStock, Throttled, alibaba, ecs
from megaflow.infra.clouds.ecs import EcsCloud
from megaflow.infra.clouds.ram_role import RamRole
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.machines import Offer, Order
from tests.infra.clouds.contract import HOUR, CloudContract
from tests.services.fakes.alibaba import signature
from tests.services.fakes.alibaba_ecs import RAM_ROLE, ZONES
from tests.services.fakes.ram_metadata import ROLE, Metadata

OFFER = Offer(instance_type="ecs.c8a.2xlarge", zone=ZONES[0])
SPOT = Offer(instance_type="ecs.c8a.2xlarge", zone=ZONES[1], is_spot=True)
TEMPORARY_KEY = {"ACCESS_KEY_ID": "STS.hushKeyId", "ACCESS_KEY_SECRET": "hushSecret", "SECURITY_TOKEN": "hush+To/ken="}


def order(amount=1, token="order-1", offer=OFFER, lease=HOUR):
    return Order(token=token, offer=offer, amount=amount, release_at=time.time() + lease)


async def launch_many(cloud, hundreds):
    return [each for n in range(hundreds) for each in await cloud.launch(order(100, f"order-{n}"))]


@pytest.fixture
async def connect(fake_ecs):
    async with AsyncExitStack() as stack:

        def open_cloud(label="ours", user_data="#!/bin/sh\n", **settings):
            cloud = EcsCloud(fake_ecs.settings(**settings), label, lambda _: user_data, {OFFER.instance_type: 200})
            return stack.enter_async_context(cloud)

        yield open_cloud


@pytest.fixture
async def cloud(connect):
    return await connect()


class TestContract(CloudContract):
    @pytest.fixture
    async def neighbour(self, connect):
        return await connect("theirs")

    @pytest.fixture(params=[OFFER, SPOT], ids=["on-demand", "spot"])
    def offer(self, request):
        return request.param


class TestLaunch:
    async def test_instance_has_a_role_a_hardened_metadata_service_and_no_public_address(self, connect, fake_ecs):
        script = "#!/bin/bash\necho 'a+b c*~ & é 漢'\n".ljust(32 * 1024 - 3, "#")
        await (await connect(user_data=script)).launch(order())

        [machine] = fake_ecs.launched
        wanted = {"RamRoleName": RAM_ROLE, "HttpTokens": "required", "InternetMaxBandwidthOut": "0"}
        wanted |= {"SystemDisk.Size": "200", "SystemDisk.Category": "cloud_essd", "InstanceChargeType": "PostPaid"}
        assert wanted.items() <= machine.launched_with.items()
        assert machine.user_data == script

    async def test_public_address_is_given_when_asked_for(self, connect, fake_ecs):
        await (await connect(public_mbps=100)).launch(order())
        assert fake_ecs.launched[0].launched_with["InternetMaxBandwidthOut"] == "100"

    async def test_short_stock_gives_what_there_is_and_then_none(self, cloud, fake_ecs):
        fake_ecs.stock[SPOT] = 3
        assert len(await cloud.launch(order(10, "first", SPOT))) == 3
        with pytest.raises(OutOfStock, match="NoStock"):
            await cloud.launch(order(7, "second", SPOT))
        assert len(await cloud.launch(order(7, "third"))) == 7

    async def test_lease_too_short_for_ecs_becomes_the_shortest_that_it_takes(self, cloud, fake_ecs):
        before = time.time()
        await cloud.launch(order(lease=-HOUR))
        assert before + 30 * 60 < fake_ecs.launched[0].release_at <= time.time() + 33 * 60

    async def test_what_ecs_would_refuse_is_named_before_any_call(self, connect, cloud, fake_ecs):
        with pytest.raises(BadInput, match=r"vswitches.*cn-hangzhou-z"):
            await cloud.launch(order(offer=Offer(instance_type="ecs.g7.large", zone="cn-hangzhou-z")))
        with pytest.raises(BadInput, match="user data takes 32769 bytes"):
            await (await connect(user_data="#" * 32769)).launch(order())
        assert fake_ecs.calls == []

    async def test_slow_answer_holds_up_no_other_call(self, cloud, fake_ecs):
        held = fake_ecs.hold("RunInstances")
        launching = asyncio.create_task(cloud.launch(order()))
        await asyncio.to_thread(held.reached.wait)

        [instance] = await cloud.instances()
        assert not launching.done()
        held.go_on.set()
        assert await launching == [instance.id]


class TestRepeatedOrder:
    """The first call took effect and its answer was lost. Another fleet worker takes the order over."""

    @pytest.fixture
    def lose(self, cloud, fake_ecs):
        async def launch(lost):
            fake_ecs.drop("RunInstances")
            with pytest.raises(Outage, match="no answer"):
                await cloud.launch(lost)
            return lost

        return launch

    @pytest.fixture
    async def successor(self, connect):
        return await connect(user_data="#!/bin/sh\n# newer settings\n")

    async def test_same_settings_get_the_ids_even_before_they_are_listed(self, lose, connect, fake_ecs):
        fake_ecs.lists_at_once = False
        lost = await lose(order(100))
        assert await (await connect()).launch(lost) == [machine.id for machine in fake_ecs.launched]
        assert len(fake_ecs.launched) == 100

    async def test_other_user_data_finds_the_instances_once_all_are_listed(self, lose, cloud, successor, fake_ecs):
        await cloud.launch(order(token="another"))
        fake_ecs.lists_at_once = False
        lost = await lose(order(60))

        for shown in fake_ecs.launched[1:3]:
            with pytest.raises(Outage, match="so far"):
                await successor.launch(lost)
            shown.is_listed = True
        fake_ecs.show()
        assert await successor.launch(lost) == [machine.id for machine in fake_ecs.launched[1:]]
        assert len(fake_ecs.launched) == 61

    @pytest.mark.parametrize("left", [0, 2])
    async def test_fewer_than_ordered_is_believed_after_a_wait(self, lose, successor, fake_ecs, monkeypatch, left):
        lost = await lose(order(3))
        for machine in fake_ecs.launched[left:]:
            del fake_ecs.machines[machine.id]

        with pytest.raises(Outage, match=f"lists {left} of"):
            await successor.launch(lost)
        monkeypatch.setattr(ecs, "LISTED_WITHIN", 0)
        assert await successor.launch(lost) == list(fake_ecs.machines)
        assert len(fake_ecs.launched) == 3

    async def test_release_time_now_too_near_does_not_double_unlisted_instances(self, lose, cloud, fake_ecs):
        fake_ecs.lists_at_once = False
        aged = (await lose(order(2))).model_copy(update={"release_at": time.time() + 600})

        with pytest.raises(Outage, match="so far"):
            await cloud.launch(aged)
        fake_ecs.show()
        assert await cloud.launch(aged) == list(fake_ecs.machines)
        assert len(fake_ecs.launched) == 2

    async def test_old_order_is_not_doubled_when_ecs_has_forgotten_its_token(self, lose, successor, fake_ecs):
        aged = (await lose(order(2))).model_copy(update={"release_at": time.time() + 600})
        fake_ecs.tokens.clear()

        assert await successor.launch(aged) == list(fake_ecs.machines)
        assert len(fake_ecs.launched) == 2


class TestListing:
    async def test_all_are_listed_past_the_limit_of_a_tag_filter(self, connect, cloud, fake_ecs):
        await (await connect("theirs")).launch(order(30))
        ours = await launch_many(cloud, 12)
        assert sorted(instance.id for instance in await cloud.instances()) == ours
        assert len(ours) == 1200

    async def test_listing_that_breaks_off_is_an_error_and_not_a_short_list(self, cloud, fake_ecs):
        await launch_many(cloud, 3)
        for action in "ListTagResources", "DescribeInstances":
            fake_ecs.throttle(action, after=1)
            with pytest.raises(Throttled, match=action):
                await cloud.instances()

    async def test_each_status_and_a_cancelled_release_time_are_read(self, cloud, fake_ecs):
        await cloud.launch(order(5))
        statuses = ["Pending", "Starting", "Running", "Stopping", "Stopped"]
        for machine, status in zip(fake_ecs.launched, statuses, strict=True):
            machine.status, machine.release_at = status, None

        found = await cloud.instances()
        assert [instance.state for instance in found] == ["pending", "pending", "running", "stopped", "stopped"]
        assert {instance.release_at for instance in found} == {None}


class TestRelease:
    async def test_a_hundred_go_in_one_call(self, cloud, fake_ecs):
        ids = await launch_many(cloud, 3)
        await cloud.release(ids[:250] + ids[:10])
        assert list(fake_ecs.machines) == ids[250:]
        assert len(fake_ecs.called("DeleteInstances")) == 3

    async def test_one_that_goes_meanwhile_does_not_save_its_batch(self, cloud, fake_ecs):
        ids = await launch_many(cloud, 1)
        held = fake_ecs.hold("DescribeInstances")
        releasing = asyncio.create_task(cloud.release(ids))
        await asyncio.to_thread(held.reached.wait)
        del fake_ecs.machines[ids[37]]
        held.go_on.set()

        await releasing
        assert fake_ecs.machines == {}
        assert len(fake_ecs.called("DeleteInstances")) <= 15

    async def test_starting_and_unlisted_ones_are_an_outage_that_spares_no_others(self, cloud, fake_ecs):
        running = await cloud.launch(order(2, "running"))
        fake_ecs.first_status = "Pending"
        starting = await cloud.launch(order(2, "starting"))
        fake_ecs.lists_at_once = False
        unlisted = await cloud.launch(order(1, "unlisted"))

        with pytest.raises(Outage, match="3 of the instances"):
            await cloud.release(running + starting + unlisted)
        assert list(fake_ecs.machines) == starting + unlisted
        fake_ecs.show()
        fake_ecs.start()
        await cloud.release(running + starting + unlisted)
        assert fake_ecs.machines == {}

    async def test_running_one_that_is_still_initialising_is_an_outage(self, cloud, fake_ecs):
        ids = await cloud.launch(order())
        fake_ecs.refuse("DeleteInstances", "IncorrectInstanceStatus.Initializing", 403)
        with pytest.raises(Outage, match="until they have started"):
            await cloud.release(ids)

    async def test_protected_or_stuck_ones_are_logged_and_hold_up_nothing(self, cloud, fake_ecs):
        ids = await cloud.launch(order(10))
        protected, stuck = fake_ecs.launched[3:5]
        protected.is_protected, stuck.status = True, "Starting"
        protected.created = stuck.created = time.time() - 600

        with capture_logs() as logs:
            await cloud.release(ids)
        assert list(fake_ecs.machines) == [protected.id, stuck.id]
        causes = {protected.id: "InvalidOperation.DeletionProtection", stuck.id: "it has not started"}
        assert {line["instance"]: line["cause"] for line in logs} == causes


class TestExtend:
    async def test_only_a_few_calls_are_under_way_at_once(self, cloud, fake_ecs):
        ids, wanted = await cloud.launch(order(40)), time.time() + 2 * HOUR
        held = [fake_ecs.hold("ModifyInstanceAutoReleaseTime", after=n) for n in range(ecs.AT_ONCE)]
        extending = asyncio.create_task(cloud.extend(ids, wanted))
        await asyncio.to_thread(held[-1].reached.wait)
        await cloud.launch(order(token="meanwhile"))
        fake_ecs.mend()

        await extending
        assert fake_ecs.most_at_once["ModifyInstanceAutoReleaseTime"] == ecs.AT_ONCE
        assert all(fake_ecs.machines[each].release_at >= wanted for each in ids)

    async def test_throttled_pass_does_the_most_urgent_and_a_repeat_only_the_rest(self, cloud, fake_ecs, monkeypatch):
        monkeypatch.setattr(ecs, "AT_ONCE", 1)
        ids = await cloud.launch(order(20, "later")) + await cloud.launch(order(1, "urgent", lease=0.6 * HOUR))
        wanted = time.time() + 2 * HOUR
        fake_ecs.throttle("ModifyInstanceAutoReleaseTime", after=10, times=100)
        with pytest.raises(Throttled):
            await cloud.extend(ids, wanted)
        done = {machine.id for machine in fake_ecs.launched if machine.release_at >= wanted}
        assert len(done) == 10

        fake_ecs.mend()
        await cloud.extend(ids, wanted)
        asked = [call["InstanceId"] for call in fake_ecs.called("ModifyInstanceAutoReleaseTime")]
        assert asked[0] == ids[-1]
        assert all(asked.count(each) == 1 for each in done)
        assert all(machine.release_at >= wanted for machine in fake_ecs.launched)

    async def test_release_time_is_never_brought_forward_and_a_missing_one_is_set(self, cloud, fake_ecs):
        ids = await cloud.launch(order(2, lease=5 * HOUR))
        far, endless = fake_ecs.launched
        before, endless.release_at = far.release_at, None

        await cloud.extend(ids, time.time() + HOUR)
        assert far.release_at == before > endless.release_at

    @pytest.mark.parametrize(("code", "warnings"), [("NoSuchResource", 0), ("ChargeTypeViolation", 1)])
    async def test_refusal_for_one_instance_stops_no_others(self, cloud, fake_ecs, code, warnings):
        ids, wanted = await cloud.launch(order(10)), time.time() + 2 * HOUR
        fake_ecs.refuse("ModifyInstanceAutoReleaseTime", code, 403)
        with capture_logs() as logs:
            await cloud.extend(ids, wanted)
        assert sum(machine.release_at >= wanted for machine in fake_ecs.launched) == 9
        assert len(logs) == warnings


class TestReport:
    async def test_nothing_is_sent_unless_asked_for(self, cloud, fake_ecs):
        await cloud.report({"instances": 3})
        assert fake_ecs.calls == []

    async def test_more_figures_than_one_call_takes_all_arrive(self, connect, fake_ecs):
        await (await connect(send_metrics=True)).report({f"figure_{n:02}": n / 2 for n in range(25)})
        expected = [(f"megaflow_figure_{n:02}", {"deployment": "ours"}, {"value": n / 2}) for n in range(25)]
        assert sorted(fake_ecs.metrics) == expected

    async def test_refusal_inside_a_200_is_an_error(self, connect):
        with pytest.raises(BadInput, match="PutCustomMetric with 400"):
            await (await connect(send_metrics=True)).report({"no spaces": 1})


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (400, "Throttling", Throttled),
        (400, "Throttling.User", Throttled),
        (403, "Zone.NotOnSale", OutOfStock),
        (403, "QuotaExceed.ElasticQuota", OutOfStock),
        (400, "QuotaExceeded.PrivateIpAddress", OutOfStock),
        (403, "InvalidInstanceType.ZoneNotSupported", OutOfStock),
        (403, "CategoryNotSupported", OutOfStock),
        (403, "OperationDenied", OutOfStock),
        (400, "InvalidSystemDiskCategory.ValueNotSupported", OutOfStock),
        (403, "InvalidDiskCategory.ZoneNotSupported", OutOfStock),
        (403, "OperationDenied.CloudSSDNotSupported", OutOfStock),
        (403, "OperationDenied.FlavorNotSupported", OutOfStock),
        (403, "ImageNotSupportInstanceType", OutOfStock),
        (400, "InvalidInstanceType.ValueNotSupported", OutOfStock),
        (403, "LackResource", OutOfStock),
        (403, "OperationDenied.ImageNotValid", BadInput),
        (500, "InternalError", Outage),
        (503, "ServiceUnavailable", Outage),
        (400, "IdempotentProcessing", Outage),
        (403, "Forbidden.RAM", BadInput),
        (403, "InvalidAccountStatus.NotEnoughBalance", BadInput),
        (404, "InvalidImageId.NotFound", BadInput),
    ],
)
async def test_refusal_becomes_the_error_that_says_what_to_do(cloud, fake_ecs, status, code, kind):
    fake_ecs.refuse("RunInstances", code, status, "Here is\nwhy.")
    with pytest.raises(kind, match=f"RunInstances with {code}: Here is why"):
        await cloud.launch(order())
    assert len(fake_ecs.calls) == 1


async def test_a_passing_conflict_is_not_taken_for_a_lock(cloud, fake_ecs):
    ids = await cloud.launch(order())
    for action in ("ModifyInstanceAutoReleaseTime", "DeleteInstances"):
        fake_ecs.refuse(action, "InvalidOperation.Conflict", 409)

    with pytest.raises(Outage, match="Conflict"):
        await cloud.extend(ids, time.time() + 2 * HOUR)
    with pytest.raises(Outage, match="Conflict"):
        await cloud.release(ids)


class TestCredentials:
    @pytest.fixture
    def temporary_key(self, fake_ecs, monkeypatch):
        key, secret, token = TEMPORARY_KEY.values()
        fake_ecs.keys = {key: (secret, token)}
        for name, value in TEMPORARY_KEY.items():
            monkeypatch.setenv(f"ALIBABA_CLOUD_{name}", value)

    async def test_temporary_key_signs_with_its_token(self, temporary_key, connect):
        assert len(await (await connect()).launch(order())) == 1

    async def test_ram_role_is_followed_from_key_to_key(self, connect, fake_ecs, monkeypatch):
        with Metadata() as metadata:
            monkeypatch.delenv("ALIBABA_CLOUD_ACCESS_KEY_ID")
            monkeypatch.setattr(RamRole, "of_this_machine", lambda: RamRole(ROLE, metadata.url))
            cloud = await connect()
            for number in 1, 2:
                metadata.rotate(f"STS.{number}", f"secret-{number}", f"token-{number}")
                fake_ecs.keys = {f"STS.{number}": (f"secret-{number}", f"token-{number}")}
                await cloud.launch(order(token=f"order-{number}"))
                monkeypatch.setattr(alibaba, "KEY_SECONDS", 0)
        assert len(fake_ecs.launched) == 2

    @pytest.mark.parametrize("fault", ["wrong secret", "echo", "closed port"])
    async def test_no_error_or_log_holds_any_part_of_the_key(self, temporary_key, connect, fake_ecs, caplog, fault):
        caplog.set_level(logging.DEBUG)
        if fault == "wrong secret":
            fake_ecs.keys = {TEMPORARY_KEY["ACCESS_KEY_ID"]: ("another", None)}
        fake_ecs.refuse("RunInstances", "IncompleteSignature", 400, "string to sign is: SecurityToken%3Dhush%252BTo")
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}" if fault == "closed port" else fake_ecs.url
            with pytest.raises((BadInput, Outage), match=r"Secret is incorrect|status 400|refused\)") as caught:
                await (await connect(endpoint=endpoint)).launch(order())
        assert "hush" not in "".join(traceback.format_exception(caught.value)) + caplog.text

    async def test_missing_key_is_named(self, connect, monkeypatch):
        monkeypatch.delenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET")
        with pytest.raises(BadInput, match="ALIBABA_CLOUD_ACCESS_KEY_SECRET"):
            await connect()


async def test_missing_sdk_names_the_extra(connect, monkeypatch):
    monkeypatch.setitem(sys.modules, "aliyunsdkecs", None)
    with pytest.raises(BadInput, match=r"\.\[aliyun\]"):
        await connect()


@pytest.mark.parametrize(
    "wrong",
    [
        {"region": "cn/hangzhou"},
        {"endpoint": "ecs.example"},
        {"endpoint": "https://a:b@ecs.example"},
        {"vswitches": {}},
    ],
)
def test_wrong_setting_is_named(fake_ecs, wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        fake_ecs.settings(**wrong)


def test_fake_signs_as_the_worked_example_in_alibabas_docs_does():
    call = {"Action": "DescribeRegions", "Version": "2014-05-26", "Format": "XML", "Timestamp": "2016-02-23T12:46:24Z"}
    call |= {"AccessKeyId": "testid", "SignatureMethod": "HMAC-SHA1", "SignatureVersion": "1.0"}
    call |= {"SignatureNonce": "3ee8c1b8-83d3-44af-a94f-4e0ad82fd6cf"}
    assert signature("GET", call, "testsecret") == "OLeaidS1JvxuMvnyHOwuJ+uX5qY="
