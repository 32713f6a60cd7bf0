"""Playing the other workers to one rollout's fold, an event at a time."""

from megaflow.domain.rollout.checkpoints import to_restore
from megaflow.domain.rollout.fold import apply, decide, start
from megaflow.schemas import events as e
from megaflow.schemas.topics import ROLLOUTS
from tests import builders


class Story:
    def __init__(self, **request):
        admitted = builders.event(e.RolloutAdmitted(slot=0, request=builders.request(**request)))
        self.rollout = start(admitted)
        apply(self.rollout, admitted)

    def hear(self, data):
        return apply(self.rollout, builders.event(data))

    def plan(self, waited=0, absence=None):
        return decide(self.rollout, waited, absence)

    def wants(self, kind, **when):
        return [send.data for send in self.plan(**when).sends if isinstance(send.data, kind)]

    def echo(self, **when):
        """Read back what the worker writes to its own partition, until it writes no more."""
        while own := [send.data for send in self.plan(**when).sends if send.topic == ROLLOUTS]:
            assert all(self.hear(data) for data in own)
        return self

    @property
    def sandbox(self):
        return self.rollout.sandbox.number

    @property
    def ending(self):
        return self.echo().rollout.ending

    def placed(self):
        assert self.hear(e.EnvPlaced(sandbox=self.sandbox, host=f"host-{self.sandbox}"))
        return self

    def opened(self):
        assert self.placed().hear(e.EnvReady(sandbox=self.sandbox, seconds=1))
        return self.echo()

    def opened_with_checkpoints(self):
        """By a host that does what it is asked."""
        (opening,) = self.placed().wants(e.Open)
        facts = {"is_restored": bool(opening.restore), "is_recorded": bool(opening.checkpoint_folder)}
        assert self.hear(e.EnvReady(sandbox=self.sandbox, seconds=1, **facts))
        return self.echo()

    def saved(self, name=None, **fields):
        """With no name, the last unit changed nothing."""
        checkpoint = name and builders.checkpoint(name, **fields)
        assert self.hear(e.CheckpointStored(**self._unreported, checkpoint=checkpoint))
        return self

    def skipped(self, reason):
        assert self.hear(e.CheckpointSkipped(**self._unreported, reason=reason))
        return self

    @property
    def _unreported(self):
        sandbox = self.rollout.sandbox
        return {"sandbox": sandbox.number, "first": sandbox.recorded + 1, "last": sandbox.done}

    def restored(self):
        """Open the next sandbox, and give its checkpoint's name and the commands that it then runs."""
        point, commands = to_restore(self.rollout), []
        self.opened_with_checkpoints()
        while executes := self.wants(e.Execute):
            commands.append(executes[0].command)
            self.executed()
        return point and point.checkpoint.base, commands

    def replied(self, reply, seconds=1):
        assert self.hear(e.ModelResponded(**self.plan().ask.model_dump(), reply=reply, seconds=seconds))
        return self.echo()

    def executed(self, **outcome):
        (command,) = self.wants(e.Execute)
        place = command.model_dump(include={"sandbox", "step", "action"})
        assert self.hear(e.ActionExecuted(**place, outcome=builders.outcome(**outcome)))
        return self.echo()

    def stepped(self, command, **outcome):
        return self.replied(builders.reply(command)).executed(**outcome)

    def finished(self):
        return self.replied(builders.reply(content="Done."))

    def verified(self, reward, **more):
        (command,) = self.wants(e.Grade)
        problem = "no reward" if reward is None else None
        verdict = e.VerifierFinished(
            sandbox=command.sandbox, reward=reward, problem=problem, outcome=builders.outcome(), **more
        )
        assert self.hear(verdict)
        return self.echo()

    def lost(self, cause):
        assert self.hear(e.EnvLost(sandbox=self.sandbox, cause=cause))
        return self.echo()
