"""What the pages about runs say, read over HTTP from one dashboard."""

import re

import pytest

from megaflow.dashboard import charts, filters
from megaflow.schemas import events as e
from megaflow.schemas import topics
from tests.dashboard.sketches import get, post, showing, sketch
from tests.services.browser import start_dashboard
from tests.services.cli import MegaFlow

LOST, NO_HOST = ("sandbox_lost", "the host went away"), ("no_host", "no host has room")
MIXED = {"a": [1, 1], "b": [1, 0], "c": [0, LOST], "d": [NO_HOST, NO_HOST], "e": ["running", "waiting"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with MegaFlow(tmp_path_factory.mktemp("views")) as megaflow:
        ids = sketch(megaflow, "mixed", MIXED)
        sketch(megaflow, "better", {"a": [1, 0], "b": [1, 1], "c": [1, 1], "d": [1, 1], "z": [0, 0]})
        sketch(megaflow, "long", {f"task-{n:03}": [n / 250] for n in range(250)})
        sketch(megaflow, "deep", {"only": [1] * 40})
        sketch(megaflow, "retried", {"a": [LOST]})
        sketch(megaflow, "retried", {"a": [1]}, retry=1)
        sketch(megaflow, "stopped", {"a": ["waiting"]})
        pause = e.RunPaused(run="stopped", cause="no_host", detail="ten in a row")
        post(megaflow, "stopped", (topics.SLOTS, "stopped", pause))
        url = start_dashboard(megaflow).url
        showing(url, "no workers")
        showing(url, "6 in all")
        yield url, ids


def test_the_first_page_says_how_each_run_stands_and_puts_trouble_first(site):
    text = get(site[0]).text

    assert "stopped is paused: no_host: ten in a row" in text
    assert "Began stopped bash · scripted paused" in text
    assert "mixed bash · scripted no workers 8 of 10 · 1 running 0.300 0.600 of graded 3 failed no_host and 1" in text
    assert "Running 1 2 waiting" in text
    assert "Cost $77.50" in text


def test_a_runs_page_groups_failures_by_cause_and_links_to_just_those(site):
    url, ids = site
    page = get(url, "/runs/mixed")

    assert re.search(r"no_host 2 no host has room \w+ .*sandbox_lost 1 the host went away", page.text)
    assert "Rollouts 1 60% 3 0 40% 2" in page.text
    assert "finished 100% 5 0.600" in page.text
    assert "Own cost $2.00" in page.text
    assert page.rollouts[-1] == ids["e", 0]
    link = re.search(r'href="([^"]*cause=no_host)"', page.html)[1].replace("&amp;", "&")
    assert get(url, link).rollouts == [ids["d", 0], ids["d", 1]]


def test_many_rewards_are_shown_in_tenths(site):
    text = get(site[0], "/runs/long").text

    assert all(f"{n / 10:g} to {(n + 1) / 10:g} 10% 25" in text for n in range(10))


@pytest.mark.parametrize(
    ("query", "places"),
    [
        ("status=passed", "a0 a1 b0"),
        ("status=not+passed", "b1 c0"),
        ("status=waiting", "e1"),
        ("phase=queue", "e0"),
        ("task=c", "c0 c1"),
        ("containing=B&stop_reason=finished", "b0 b1"),
        ("containing=%25", ""),
        ("containing=%FF%ED%A0%80&task=%00", ""),
        ("cause=%27+OR+1--", ""),
        ("status=failed&order=last+ended&task=c", "c1"),
    ],
)
def test_the_list_is_filtered(site, query, places):
    url, ids = site
    page = get(url, f"/runs/mixed/rollouts?{query}")

    assert (page.status, page.rollouts) == (200, [ids[task, int(sample)] for task, sample in places.split()])


@pytest.mark.parametrize("path", ["rollouts?order=requested", "rollouts?order=longest", "grid?tasks=all"])
def test_pages_hold_each_rollout_once_and_one_past_the_end_is_the_last(site, path):
    pages = [get(site[0], f"/runs/long/{path}&page={number}").rollouts for number in (1, 2, 3, 99)]

    assert len({rollout for page in pages[:3] for rollout in page}) == sum(map(len, pages[:3])) == 250
    assert pages[3] == pages[2]


@pytest.mark.parametrize(
    ("path", "rows"),
    [
        ("mixed/grid", "a ✓ ✓ 1.00 b ✓ 0 0.50 c 0 ✕ 0.00 d ✕ ✕ - e ◐ · -"),
        ("mixed/grid?tasks=mixed+rewards", "b ✓ 0 0.50"),
        ("mixed/grid?tasks=never+passed", "c 0 ✕ 0.00"),
        ("mixed/grid?tasks=always+passed", "a ✓ ✓ 1.00"),
        ("mixed/grid?tasks=with+failures&containing=c", "c 0 ✕ 0.00"),
        ("retried/grid", "a ✓ 1.00"),
        ("deep/grid", f"only {'✓ ' * 32}8 more 1.00"),
    ],
)
def test_the_grid_has_a_sign_for_each_latest_try(site, path, rows):
    text = get(site[0], f"/runs/{path}").text.replace(filters.UNKNOWN, "-")

    assert f"graded samples. {rows} /" in text


def test_runs_in_two_logs_are_compared_over_the_tasks_that_they_share(site):
    text = get(site[0], "/compare?run=mixed&other=better").text

    assert "Change in mean reward +0.500" in text
    assert "3 / 1 / 0 of 4 shared tasks" in text
    assert "c 0.000 0/2 1.000 2/2 +1.000 d 0.000 0/2 1.000 2/2 +1.000 a 1.000 2/2 0.500 1/2 -0.500" in text
    assert "mixed has 2 unfinished rollouts" in text
    assert "1 of the tasks of better, such as z" in text
    assert "share no task" in get(site[0], "/compare?run=mixed&other=long").text


@pytest.mark.parametrize(
    "path", ["/runs/mxed", "/runs/mxed/grid", "/compare?run=long&other=mxed", "/search?q=mxed%00%FF"]
)
def test_an_unknown_run_names_the_nearest(site, path):
    page = get(site[0], path)

    assert (page.status, "The nearest The run mixed All runs" in page.text) == (404, True)


def test_a_mistyped_rollout_names_the_nearest(site):
    url, ids = site
    rollout = ids["a", 0]

    for mistyped in ("z" + rollout[1:], rollout[:-1] + "z"):
        page = get(url, f"/rollouts/{mistyped}")
        assert (page.status, page.rollouts[0]) == (404, rollout)


def test_a_search_goes_to_the_one_thing_that_it_can_mean(site):
    url, ids = site

    assert get(url, "/search?q=+BETT+").headers["Location"] == "/runs/better"
    assert get(url, f"/search?q={ids['b', 1][:8]}").headers["Location"] == f"/rollouts/{ids['b', 1]}"


@pytest.mark.parametrize("query", ["page=0", "page=x", "page=%C2%B2", "page=" + "9" * 5000, "order=id", "status=1"])
def test_a_bad_address_says_which_part_is_wrong(site, query):
    page = get(site[0], f"/runs/mixed/rollouts?{query}")

    assert (page.status, f"The {query.partition('=')[0]} must be" in page.text) == (400, True)


@pytest.mark.parametrize("span", [0, 71, 72, 5_000, 10**7])
def test_throughput_keeps_every_rollout_in_a_bounded_number_of_columns(span):
    chart = charts.throughput([(990, 3, 1), (1000, 40, 0), (1000 + span, 7, 2)], 60_000, 60 * (1000 + span))

    assert len(chart.columns) <= charts.MOST_COLUMNS + 1
    assert [sum(it.ended for it in chart.columns), sum(it.failed for it in chart.columns)] == [50, 3]
    assert (max(it.ended for it in chart.columns) <= chart.top <= 60, chart.top % 2) == (True, 0)


def test_durations_round_up_into_the_next_unit():
    written = [filters.duration(it) for it in (-1, 0.0123, 0.9999, 9.99, 59.7, 3599.8, 200_000)]

    assert written == ["0 s", "12 ms", "1.0 s", "10 s", "1 m 00 s", "1 h 00 m", "2 d 7 h"]


def test_text_loses_terminal_escapes_and_spells_out_other_controls():
    assert filters.text("\x1b[1;31mred\x1b[0m \x1b]0;title\x07\u202ea\0\r\n") == "red \\u202ea\\x00\n"
