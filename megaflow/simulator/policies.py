"""The ways of running the same rollouts that are compared."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings, InstanceType
from megaflow.schemas.settings import Settings
from megaflow.simulator.fleet import SimulatedFleet
from megaflow.simulator.hosts import Hardware
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.outcome import PolicyOutcome, sum_up
from megaflow.simulator.run import SimulatedRun
from megaflow.simulator.workload import draw

BIG_MACHINE = Hardware(cpus=208, memory_mb=3 * 2**20, mbps=1000)
TASKS_ON_BIG_MACHINE = 50
SMALL_CPUS, SMALL_MEMORY_MB = 8, 16_384
ANY_NUMBER = 10**7

PACKED_TYPES = {"8-cores-32-gb": InstanceType(cpus=8, memory_mb=32_768, price=0.3735)}
"""At the prices of a core and of a gigabyte that the paper's two machines imply."""
PACKED_HOST = HostSettings(cpu_overcommit=6, memory_overcommit=3.2)


def ours(settings: Settings) -> tuple[FleetSettings, HostSettings]:
    """A user's own fleet runs with their host settings, even where those are the defaults."""
    if settings.fleet:
        return settings.fleet, settings.host
    host = settings.host if "host" in settings.model_fields_set else PACKED_HOST
    return FleetSettings(cloud="local", types=PACKED_TYPES, max_instances=ANY_NUMBER), host


class PolicyComparison:
    def __init__(self, inputs: Inputs, settings: Settings, tasks: int) -> None:
        self._inputs, self._settings = inputs, settings
        self._profiles = draw(inputs, tasks)
        self._at_once = min(tasks, settings.concurrency) if "concurrency" in settings.model_fields_set else tasks

    async def outcomes(self, spot: bool = False) -> list[PolicyOutcome]:
        megaflow = await self.megaflow()  # First, as it is the one that a user's settings can make impossible.
        return [await self.centralised(), await self.paper(), megaflow, *([await self.spot()] if spot else [])]

    async def centralised(self) -> PolicyOutcome:
        """It is billed as the paper bills it: the machines for their rollouts' mean time, and not for the tail."""
        settings = self._with(host=HostSettings(), mode="persistent")
        run = SimulatedRun(self._inputs, settings, self._profiles, knows_images=False)
        machines = math.ceil(self._at_once / TASKS_ON_BIG_MACHINE)
        for number in range(machines):
            run.add_host(f"machine-{number}", BIG_MACHINE, e.Heartbeat(kind="docker", capacity=TASKS_ON_BIG_MACHINE))

        async def tick() -> None:
            run.schedule()

        await self._play(run, tick, lambda: run.is_done)
        each_second = machines * self._inputs.centralised_price / 3600
        cost = each_second * sum(it.ended - it.admitted for it in run.ended) / self._at_once
        return sum_up("centralised", run, self._inputs, machines, cost, each_second * run.ended[-1].ended - cost)

    async def paper(self) -> PolicyOutcome:
        """A task that declares more than the instance has gets all of it."""
        small = InstanceType(cpus=SMALL_CPUS, memory_mb=SMALL_MEMORY_MB, price=self._inputs.paper_price)
        fleet = FleetSettings(cloud="local", types={"ecs.c8a.2xlarge": small}, max_instances=ANY_NUMBER)
        host = HostSettings()
        cpus = min(self._inputs.declared_cpus, SMALL_CPUS)
        memory_mb = min(self._inputs.declared_memory_mb, small.room(host).memory_mb)
        inputs = self._inputs.model_copy(update={"declared_cpus": cpus, "declared_memory_mb": memory_mb})
        return await self._rent("paper", inputs, fleet, self._with(host=host, mode="ephemeral"))

    async def megaflow(self) -> PolicyOutcome:
        return await self._ours("megaflow", lambda kind: None)

    async def spot(self) -> PolicyOutcome:
        share = 1 - self._inputs.spot_discount
        return await self._ours(
            "megaflow-spot", lambda it: it.price * share if it.spot_price is None else it.spot_price
        )

    async def _ours(self, policy: str, spot_price: Callable[[InstanceType], float | None]) -> PolicyOutcome:
        fleet, host = ours(self._settings)
        types = {name: kind.model_copy(update={"spot_price": spot_price(kind)}) for name, kind in fleet.types.items()}
        size = self._inputs.environment.size
        rooms = [room for kind in types.values() if size.fits(room := kind.room(host))]
        if not rooms:
            raise BadInput(f"no instance type has room for a task that declares {size}")

        # Those that a full fleet has no room for wait in their queue, where they cost the simulation nothing.
        on_each = 1 if self._settings.mode == "ephemeral" else math.floor(1e-9 + 1 / min(map(size.share_of, rooms)))
        settings = self._with(host=host, concurrency=min(self._at_once, fleet.max_instances * on_each))
        return await self._rent(policy, self._inputs, fleet.model_copy(update={"types": types}), settings)

    async def _rent(self, policy: str, inputs: Inputs, fleet: FleetSettings, settings: Settings) -> PolicyOutcome:
        run = SimulatedRun(inputs, settings, self._profiles)
        renting = SimulatedFleet(run, inputs, fleet, settings.host)
        await self._play(run, renting.tick, lambda: run.is_done and renting.is_back_to_rest)
        bills = renting.bills()
        return sum_up(policy, run, inputs, len(bills), sum(bills))

    async def _play(self, run: SimulatedRun, tick: Callable[[], Awaitable[None]], is_over: Callable[[], bool]) -> None:
        """Hosts run on exact times. The scheduler and the fleet look at them in ticks, a thousand or so a rollout."""
        seconds = min(max(self._inputs.rollout_minutes * 60 / 1000, 1), 5)
        patience = 24 * 3600 + 10 * max(sum(map(sum, profile.steps)) for profile in self._profiles)
        while not is_over():
            await tick()
            run.clock.advance(seconds)
            if run.clock.now - (run.ended[-1].ended if run.ended else 0) > patience:
                raise BadInput(f"this run would not end: nothing finished in {patience / 3600:.0f} simulated hours")
            await asyncio.sleep(0)  # Or Ctrl-C would wait for the end.

    def _with(self, **changes: object) -> Settings:
        return self._settings.model_copy(update={"concurrency": self._at_once, **changes})
