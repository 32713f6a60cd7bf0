"""A ledger with a queue behind it, driven as a scheduler would."""

from megaflow.domain.scheduling.admission import Backlog, admit
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.placement import place
from megaflow.schemas import events as e
from megaflow.schemas.machines import Size
from tests.builders import event, request


def size(cpus=1, gb=1, disk=0):
    return Size(millicpus=cpus * 1000, memory_mb=gb * 1024, disk_mb=disk)


def host(room=None, capacity=1000, **fields):
    return e.Heartbeat(roles=["host"], kind="docker", capacity=capacity, room=room, **fields)


class Book:
    def __init__(self):
        self.ledger = Ledger()
        self.queues = {}

    def write(self, *entries):
        told = []
        for subject, data in entries:
            told += self.ledger.apply(event(data, subject), self.ledger.offset)
            self.ledger.offset += 1
        return told

    def queue(self, name, count):
        waiting = self.queues.setdefault(name, [])
        waiting += [request(run=name, sample=len(waiting) + n) for n in range(count)]

    def proposals(self, limit=1000, total=None):
        backlogs = [
            Backlog(name, limit, list(enumerate(waiting))[self.ledger.position(name) :])
            for name, waiting in self.queues.items()
        ]
        return admit(self.ledger, backlogs, 10, total)

    def admit(self, limit=1000, total=None):
        return self.write(*self.proposals(limit, total))

    def want(self, needs=None, **fields):
        self.queue("default", 1)
        (rollout,) = self.admit()
        self.write((rollout, e.EnvRequested(sandbox=1, size=needs or size(), **fields)))
        return rollout

    def want_next(self, rollout):
        wanted = self.ledger.slots[rollout].wanted
        self.write((rollout, wanted.model_copy(update={"sandbox": wanted.sandbox + 1})))

    def place(self, hosts, locality=None):
        return {
            rollout: self.ledger.slots[rollout].host for rollout in self.write(*place(self.ledger, hosts, locality))
        }

    def free(self, rollout, cost=0):
        self.write((rollout, e.SlotFreed(number=self.ledger.slots[rollout].number, cost=cost)))
