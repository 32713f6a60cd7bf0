"""Marks each test by what it needs, and with `--quick` leaves out every test that needs anything.

Most marks follow from a test's fixtures and parameters. A test that starts a service by itself names it.
"""

import pytest

from tests import services

NEEDS = {
    "kafka": "a Kafka broker",
    "docker": "a Docker engine",
    "images": "the Debian image, converted for local sandboxes",
    "s3": "an S3 server",
    "browser": "Chromium",
    "prometheus": "Prometheus or promtool",
    "download": "a program or package that is fetched on first use",
    "workers": "MegaFlow's workers, running as processes of their own",
    "real_model": "torch and a real model; it runs under `make test-models`",
}
BY_FIXTURE = {
    "kafka_cluster": "kafka",
    "docker_engine": "docker",
    "image_store": "images",
    "instance": "docker",
    "real_registry": "docker",
    "s3_server": "s3",
    "browser": "browser",
    "with_extras": "download",
    "megaflow_with_extras": "download",
    "harbor_python": "download",
    "parse_asyncapi": "download",
}
BY_PARAMETER = ("kafka", "docker", "images", "s3")
"""Fixtures that serve several kinds of one thing have these among their parameters."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need no server, engine or model")


def pytest_configure(config):
    services.is_quick = config.getoption("quick")
    for name, what in NEEDS.items():
        config.addinivalue_line("markers", f"{name}: needs {what}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        for need in _needs_of(item):
            item.add_marker(need)
    if services.is_quick:
        left_out = {item for item in items if any(map(item.get_closest_marker, NEEDS))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _needs_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    yield from (BY_FIXTURE[name] for name in item.fixturenames if name in BY_FIXTURE)
    yield from (value for value in parameters.values() if isinstance(value, str) and value in BY_PARAMETER)
    if {"kind", "image"} <= set(item.fixturenames) and "kind" not in parameters:  # A module for Docker alone.
        yield "docker"
    if item.path.parent.name == "end_to_end":
        yield "workers"
