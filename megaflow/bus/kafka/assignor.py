"""Assigns a group's partitions evenly, and moves as few as it can, since a new owner has to read their history.

aiokafka's default moves nearly all of them when one member dies, and its sticky assignor keeps its state in its class,
which the groups of one process would share.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata
from pydantic import BaseModel


class MemberAssignment(BaseModel):
    round: int = 0
    """A member that missed a round may still name partitions that have since gone to another."""
    partitions: list[int] = []


def assign_partitions(
    partitions: Iterable[int], assignments: Mapping[str, MemberAssignment]
) -> dict[str, MemberAssignment]:
    """A tie goes to the member whose name sorts first."""
    rounds = sorted(assignments, key=lambda member: assignments[member].round)
    holders = {partition: member for member in rounds for partition in assignments[member].partitions}
    shares: dict[str, list[int]] = {member: [] for member in sorted(assignments)}

    def size(member: str) -> int:
        return len(shares[member])

    for partition in sorted(partitions, key=lambda it: (it not in holders, it)):
        shares[holders.get(partition) or min(shares, key=size)].append(partition)
    while size(fullest := max(shares, key=size)) > size(emptiest := min(shares, key=size)) + 1:
        shares[emptiest].append(shares[fullest].pop())
    return {
        member: MemberAssignment(round=assignments[rounds[-1]].round + 1, partitions=share)
        for member, share in shares.items()
    }


class StickyAssignor:
    """One member's assignor, as aiokafka calls it."""

    name = "roundrobin"
    """The default's, since a group refuses a member that names another. Whichever kind leads can assign for both."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._last = _encode(MemberAssignment())

    def metadata(self, topics: Iterable[str]) -> Any:
        return ConsumerProtocolMemberMetadata(0, list(topics), self._last)

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        """A member that has not yet heard of the topic gets nothing, and joins again when it has."""
        knowing = {member: it.user_data for member, it in members.items() if self._topic in it.subscription}
        assignments = {member: MemberAssignment.model_validate_json(data or "{}") for member, data in knowing.items()}
        assigned = (
            assign_partitions(cluster.partitions_for_topic(self._topic) or (), assignments) if assignments else {}
        )
        return {member: self._assignment(assigned.get(member, MemberAssignment())) for member in members}

    def on_assignment(self, assignment: Any) -> None:
        self._last = assignment.user_data

    def _assignment(self, assignment: MemberAssignment) -> Any:
        share = [(self._topic, assignment.partitions)] if assignment.partitions else []
        return ConsumerProtocolMemberAssignment(0, share, _encode(assignment))


def _encode(assignment: MemberAssignment) -> bytes:
    return assignment.model_dump_json().encode()
