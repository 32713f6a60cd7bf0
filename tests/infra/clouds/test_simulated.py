import time

import pytest

from megaflow.infra.clouds.simulated import GONE, RUNNING, SimulatedCloud
from megaflow.schemas import events as e
from megaflow.schemas.machines import Offer, Order
from megaflow.simulator.clock import VirtualClock
from tests.infra.clouds.contract import CloudContract

ON_DEMAND = Offer(instance_type="small", zone="a")
SPOT = Offer(instance_type="small", zone="a", is_spot=True)


class TestContract(CloudContract):
    @pytest.fixture
    def cloud(self):
        return SimulatedCloud(time.time)

    @pytest.fixture
    def neighbour(self):
        return SimulatedCloud(time.time, seed=1)

    @pytest.fixture
    def offer(self):
        return ON_DEMAND


async def test_instance_boots_after_a_while_and_ends_at_its_extended_release_time():
    clock = VirtualClock()
    cloud = SimulatedCloud(lambda: clock.now, boot_seconds=60)
    [name] = await cloud.launch(Order(token="a", offer=ON_DEMAND, amount=1, release_at=1000))
    clock.advance(29)
    assert cloud.news() == []
    clock.advance(61)
    assert cloud.news() == [(name, RUNNING)]

    await cloud.extend([name], 2000)
    clock.advance(5000)
    assert cloud.news() == [(name, GONE)]
    assert [ended for _, ended in cloud.ended] == [2000]


async def test_spot_instances_alone_are_taken_back_at_the_given_rate_and_at_their_warning_s_deadline():
    clock = VirtualClock()
    cloud = SimulatedCloud(lambda: clock.now, interruptions_per_hour=1)
    kept = await cloud.launch(Order(token="a", offer=ON_DEMAND, amount=100, release_at=10**9))
    await cloud.launch(Order(token="b", offer=SPOT, amount=1000, release_at=10**9))
    clock.advance(100 * 3600)

    deadlines = {name: news.deadline for name, news in cloud.news() if isinstance(news, e.InstanceWarned)}
    assert deadlines == {instance.id: ended for instance, ended in cloud.ended}
    assert list(cloud.living) == kept
    assert min(deadlines.values()) > 300
    assert sum(deadlines.values()) / 1000 == pytest.approx(3600 + 300, rel=0.1)
