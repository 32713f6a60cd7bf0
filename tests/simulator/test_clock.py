from functools import partial

from megaflow.simulator.clock import SharedResource, VirtualClock


def test_users_share_evenly_up_to_their_most_and_speed_up_when_others_leave():
    clock, ends = VirtualClock(), {}
    cpus = SharedResource(clock, capacity=3, most=2)
    short, long, lost = (
        partial(lambda name: ends.update({name: clock.now}), name) for name in ("short", "long", "lost")
    )
    for amount, then in ((5, short), (11, long), (100, lost)):
        cpus.use(amount, then)
    clock.after(2, partial(cpus.leave, lost))
    clock.advance(1000)

    # 2 s at 1 each, 2 s at 1.5 each, and then the last 6 alone at 2.
    assert ends == {"short": 4, "long": 7}
