"""The fleet's real planner and state, carried out on the simulated cloud."""

from collections.abc import Iterable

from megaflow.domain.fleet.planning import SETTLING, Planner
from megaflow.domain.fleet.state import FleetState
from megaflow.domain.scheduling.ledger import Entry
from megaflow.infra.clouds.simulated import SimulatedCloud
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings
from megaflow.schemas.machines import MOST_SANDBOXES
from megaflow.simulator.hosts import Hardware
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.run import SimulatedRun

QUIET_TICKS = 6
"""While no sandbox waits the fleet plans this much less often, because each plan visits every instance."""


class SimulatedFleet:
    def __init__(self, run: SimulatedRun, inputs: Inputs, fleet: FleetSettings, host: HostSettings) -> None:
        self._run, self._inputs, self._fleet, self._host = run, inputs, fleet, host
        self._cloud = SimulatedCloud(
            lambda: run.clock.now, inputs.boot_seconds, inputs.interruptions_per_hour, inputs.seed
        )
        self._planner, self._state = Planner(fleet, host), FleetState()
        self._ticks = 0
        self._planned = -1

    @property
    def is_back_to_rest(self) -> bool:
        return len(self._state.rentals) <= self._fleet.warm_instances

    def bills(self) -> list[float]:
        """One for each instance, from its launch to its end, or to now if it is kept warm."""
        now = self._run.clock.now
        spans = [*self._cloud.ended, *((instance, now) for instance in self._cloud.living.values())]
        return [(end - it.created) / 3600 * (self._fleet.price_of(it.offer) or 0) for it, end in spans]

    async def tick(self) -> None:
        run, is_warned = self._run, False
        for instance, news in self._cloud.news():
            self._record([(instance, news)])
            if isinstance(news, e.InstanceWarned):
                is_warned = True
            elif instance in self._cloud.living:
                self._boot(instance)
            else:
                run.remove_host(instance)
        run.schedule()

        self._ticks += 1
        if is_warned or (run.ledger.usage.unplaced and run.changes != self._planned) or not self._ticks % QUIET_TICKS:
            await self._take_turn()
            self._planned = run.changes

    def _boot(self, name: str) -> None:
        instance = self._cloud.living[name]
        kind = self._fleet.types[instance.offer.instance_type]
        beat = e.Heartbeat(
            kind="docker", capacity=MOST_SANDBOXES, room=kind.room(self._host), instance=name, mode=instance.mode
        )
        self._run.add_host(name, Hardware(kind.cpus, kind.memory_mb, self._inputs.instance_mbps), beat)

    async def _take_turn(self) -> None:
        run, now = self._run, self._run.clock.now
        plan = self._planner.decide(run.ledger, run.beats, self._state, now, uptime=SETTLING + now)
        self._record(plan.instances)
        run.record(plan.slots)
        for host, command in plan.hosts:
            if isinstance(command, e.Drain):
                run.hosts[host].drain(command.seconds)

        for token, order in list(self._state.orders.items()):
            self._record([(token, e.LaunchAnswered(at=now, instances=await self._cloud.launch(order)))])
        await self._cloud.release(plan.releases)
        self._record(self._state.bills(plan.releases, self._fleet, now))
        if plan.extensions:
            release_at = now + self._fleet.lease_seconds
            await self._cloud.extend(plan.extensions, release_at)
            self._record([("leases", e.LeasesExtended(instances=plan.extensions, release_at=release_at))])

    def _record(self, entries: Iterable[Entry]) -> None:
        for subject, data in entries:
            self._state.apply(Event("", "", subject, "", data))
