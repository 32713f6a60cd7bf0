"""The planner with the real ledger and placement around it, moved on by hand."""

from itertools import count

from megaflow.domain.fleet.planning import Planner
from megaflow.domain.fleet.state import FleetState
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.placement import place
from megaflow.schemas import events as e
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings
from megaflow.schemas.machines import Size
from tests.builders import event

HOST = HostSettings(cpu_overcommit=1, reserved_memory_mb=0)
SMALL = {"cpus": 4, "memory_mb": 8192, "price": 0.2}
LARGE = {"cpus": 16, "memory_mb": 32768, "price": 0.8}


def cpus(number):
    return Size(millicpus=1000 * number, memory_mb=2048 * number, disk_mb=1024)


def demand(ledger, rollouts, size, mode="persistent", kind=None):
    """What the scheduler and the agent workers write for rollouts that start."""
    for index, rollout in enumerate(rollouts):
        head = ledger.position("default") + index
        taken = {"number": ledger.number + index, "offset": head, "position": head}
        yield rollout, e.SlotTaken(queue="default", limit=10**6, run="run", **taken)
        yield rollout, e.EnvRequested(sandbox=1, size=size, mode=mode, kind=kind)


class Bench:
    def __init__(self, **settings):
        self.settings = FleetSettings(cloud="local", **{"types": {"small": SMALL, "large": LARGE}} | settings)
        self.ledger, self.state, self.hosts = Ledger(), FleetState(), {}
        self.now = self.uptime = 1000.0
        self.stock = {}
        """By type, zone and whether spot. What it does not name never runs out."""
        self.rented, self.written, self.drains = {}, [], []
        self._ids = count()
        self.take_over()

    def take_over(self):
        self.planner = Planner(self.settings, HOST)

    def write(self, entries):
        for subject, data in list(entries):
            self.written.append((subject, data))
            self.state.apply(event(data, subject))
            self.ledger.apply(event(data, subject), 0)

    def of_type(self, kind):
        return [data for _, data in self.written if isinstance(data, kind)]

    def want(self, number, size=1, **fields):
        rollouts = [f"rollout-{next(self._ids)}" for _ in range(number)]
        self.write(demand(self.ledger, rollouts, cpus(size), **fields))
        return rollouts

    def want_next(self, rollout, size=1):
        last = self.ledger.slots[rollout].wanted
        self.write([(rollout, last.model_copy(update={"sandbox": last.sandbox + 1, "size": cpus(size)}))])

    def finish(self, rollouts):
        self.write((it, e.SlotFreed(number=self.ledger.slots[it].number)) for it in rollouts)

    def decide(self):
        return self.planner.decide(self.ledger, self.hosts, self.state, self.now, self.uptime)

    def turn(self, seconds=1):
        self.now, self.uptime = self.now + seconds, self.uptime + seconds
        plan = self.decide()
        self.write(plan.instances + plan.slots)
        self.drains += plan.hosts
        for instance in plan.releases:
            assert instance in self.ledger.retired
            self.lose(instance)
        self.write(self.state.bills(plan.releases, self.settings, self.now))
        if plan.extensions:
            release_at = self.now + self.settings.lease_seconds
            self.write([("leases", e.LeasesExtended(instances=plan.extensions, release_at=release_at))])
        self.write((token, self._launch(order)) for token, order in self.state.orders.items())
        return plan

    def _launch(self, order):
        offer = tuple(dict(order.offer).values())
        amount = min(order.amount, self.stock.get(offer, order.amount))
        if offer in self.stock:
            self.stock[offer] -= amount
        launched = {f"i-{next(self._ids)}": order for _ in range(amount)}
        self.rented |= launched
        return e.LaunchAnswered(at=self.now, instances=list(launched))

    def boot(self, instances=None):
        for instance in self.rented if instances is None else instances:
            order = self.rented[instance]
            room = self.settings.types[order.offer.instance_type].room(HOST)
            beat = e.Heartbeat(kind="docker", capacity=1000, room=room, instance=instance, mode=order.mode)
            self.hosts[f"host-{instance}"] = beat

    def lose(self, instance):
        self.rented.pop(instance, None)
        self.hosts.pop(f"host-{instance}", None)

    def place(self):
        self.write(place(self.ledger, self.hosts))

    def run(self, turns=5, seconds=1):
        for _ in range(turns):
            self.turn(seconds)
            self.boot()
            self.place()

    def types(self):
        return sorted(order.offer.instance_type for order in self.rented.values())
