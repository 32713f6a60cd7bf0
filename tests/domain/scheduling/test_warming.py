from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.placement import place
from megaflow.domain.scheduling.warming import KEPT_SECONDS, RENEW_SECONDS, Warmer
from megaflow.schemas import events as e
from tests.builders import request, task
from tests.domain.scheduling.book import Book, host, size


def told(warmer, book, hosts, coming, now=0, locality=None):
    orders = warmer.choose(book.ledger, hosts, locality or ImageLocality(), coming, now)
    return [(name, warm.seconds) for _, name, warm in orders]


def test_a_hint_is_renewed_while_its_request_waits_and_withdrawn_when_that_is_gone():
    warmer, book, hosts = Warmer(2), Book(), {"own": host()}

    assert told(warmer, book, hosts, [request()]) == [("own", KEPT_SECONDS)]
    assert told(warmer, book, hosts, [request()], now=1) == []
    assert told(warmer, book, hosts, [request()], now=RENEW_SECONDS) == [("own", KEPT_SECONDS)]
    assert told(warmer, book, hosts, []) == [("own", 0)]


def test_a_sandbox_goes_to_the_host_that_warmed_it_and_the_hint_then_ends_in_silence():
    warmer, book = Warmer(2), Book()
    rollout = book.want()
    told(warmer, book, {"small": host(capacity=2)}, book.queues["default"])
    hosts = {"small": host(capacity=2), "large": host(capacity=9)}

    assert told(warmer, book, hosts, []) == []
    assert place(book.ledger, hosts)[0][1].host == "large"
    book.write(*place(book.ledger, hosts, warm=warmer.hosts))
    assert book.ledger.slots[rollout].host == "small"
    assert (told(warmer, book, hosts, []), warmer.hosts) == ([], {})


def test_a_host_is_asked_for_no_more_than_the_setting_and_its_room():
    coming = [request(sample=n, task=task(environment={"storage_mb": 1})) for n in range(5)]

    assert len(told(Warmer(3), Book(), {"own": host()}, coming)) == 3
    assert len(told(Warmer(3), Book(), {"own": host(size(8, 5, 8))}, coming)) == 2


def test_a_full_host_warms_only_if_no_other_could_get_the_rollout():
    book, hosts = Book(), {"a": host(capacity=1), "b": host(capacity=1)}
    book.want(), book.want()
    book.place(hosts)

    assert told(Warmer(2), book, hosts, [request()]) == []
    assert told(Warmer(2), book, {"a": hosts["a"]}, [request()]) == [("a", KEPT_SECONDS)]


def test_an_idle_instance_is_neither_warmed_nor_preferred():
    book, hosts = Book(), {"idle": host(instance="i-1"), "own": host()}
    rollout = book.want()

    assert told(Warmer(2), book, {"idle": hosts["idle"]}, [request()]) == []
    assert place(book.ledger, hosts, warm={rollout: "idle"}) == [(rollout, e.EnvPlaced(sandbox=1, host="own"))]


def test_only_a_host_that_holds_the_image_is_asked():
    hosts, locality, coming = (
        {"a": host(), "b": host()},
        ImageLocality(),
        [request(task=task(environment={"image": "x"}))],
    )
    assert told(Warmer(2), Book(), hosts, coming, locality=locality) == []

    locality.update("b", {"x": ["layer"]})
    assert told(Warmer(2), Book(), hosts, coming, locality=locality) == [("b", KEPT_SECONDS)]


def test_ephemeral_rollouts_and_tasks_with_sidecars_are_not_warmed():
    locality, with_sidecar = ImageLocality(), task(environment={"sidecars": [{"name": "db", "image": "x"}]})
    locality.update("own", {"x": ["layer"]})
    coming = [request(mode="ephemeral"), request(sample=1, task=with_sidecar)]

    assert told(Warmer(2), Book(), {"own": host()}, coming, locality=locality) == []
