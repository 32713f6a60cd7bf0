"""Who is shown the pages."""

import signal
from urllib.parse import urlsplit

import pytest

from tests.dashboard.sketches import get
from tests.services.browser import start_dashboard

TOKEN = "open-sesame-4711"


def test_without_a_token_only_loopback_names_are_answered_and_only_reads(dashboard):
    url = dashboard()

    for host in ("localhost:9000", "127.0.0.1", "[::1]:8780"):
        assert get(url, Host=host).status == 200
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:8780", "[", ""):
        assert (get(url, Host=host).status, get(url, "/static/live.js", Host=host).status) == (403, 403)
    assert get(url, form="a=1").status == 405
    for path in ("/", "/no/such/page"):
        assert "default-src 'none'; script-src 'self';" in get(url, path).headers["Content-Security-Policy"]


@pytest.mark.parametrize(("token", "problem"), [(None, "needs a token"), (" ", "needs a token"), ("é", "of ASCII")])
def test_it_does_not_listen_beyond_loopback_without_a_sound_token(megaflow, token, problem):
    done = megaflow("dashboard", "--host", "0.0.0.0", "--port", 0, dashboard_token=token)

    assert (done.returncode, problem in done.err, "MEGAFLOW_DASHBOARD_TOKEN" in done.err) == (2, True, True)


def test_a_token_is_asked_for_once_and_never_written_down(megaflow):
    server = start_dashboard(megaflow, "--verbose", dashboard_token=TOKEN)
    url = server.url

    for wrong in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {TOKEN}é"}, {"form": "token=%FF"}):
        refused = get(url, "/runs/any", **wrong)
        assert (refused.status, str(megaflow.home) in refused.html) == (401, False)
    assert get(url, Authorization=f"Bearer {TOKEN}", Host="example.com").status == 200

    signed_in = get(url, "/compare?page=2", form=f"token={TOKEN}")
    cookie, *attributes = signed_in.headers["Set-Cookie"].split("; ")
    assert (signed_in.status, signed_in.headers["Location"]) == (303, "/compare?page=2")
    assert {"HttpOnly", "SameSite=Lax"} <= {*attributes}
    assert (get(url, Cookie=cookie).status, get(url, Cookie=cookie + "0").status) == (200, 401)
    assert get(url, "//example.com/", form=f"token={TOKEN}").headers["Location"] == "/example.com/"

    server.send_signal(signal.SIGTERM)
    assert server.finished().returncode == 0
    assert TOKEN not in server.out + server.err + cookie


def test_a_bus_address_with_a_password_is_refused_and_not_shown(megaflow):
    done = megaflow("dashboard", "--port", 0, "--bus", "kafka://user:hunter2@127.0.0.1:1")

    assert (done.returncode, "credentials" in done.err, "hunter2" in done.err) == (2, True, False)


def test_a_port_that_is_taken_is_named(megaflow, dashboard):
    port = urlsplit(dashboard()).port

    done = megaflow("dashboard", "--port", port)

    assert (done.returncode, f"error: cannot listen on 127.0.0.1:{port}" in done.err) == (2, True)


@pytest.mark.parametrize("login", ["user:hunter2", ":hunter2"])
def test_a_replica_cannot_have_a_password_in_the_address_that_the_pages_show(megaflow, login):
    done = megaflow("dashboard", "--port", 0, base_url=f"http://{login}@127.0.0.1:1/v1")

    assert (done.returncode, "must hold no user" in done.err, "hunter2" in done.err) == (2, True, False)
