"""The real rules, on a real Docker bridge in a stand-in for an instance."""

import json
import shlex

import pytest

from megaflow.infra.clouds.firewall import firewall_script
from megaflow.schemas.boot_settings import BootSettings
from megaflow.schemas.networks import Destination
from tests.services import instance as site
from tests.services.cli import wait_until
from tests.services.docker import IMAGE
from tests.services.instance import instance  # noqa: F401

SETTINGS = BootSettings(metadata_url=f"http://{site.METADATA}", closed_networks=[site.PRIVATE_NETWORK])
SCRIPT = firewall_script(["bus.test:9092"], SETTINGS)
OPEN = {"outside": (site.OUTSIDE, 8000), "outside by name": ("outside.test", 8000)}
CLOSED = {
    "bus": (site.BUS, 9092),
    "another port of the bus": (site.BUS, 8000),
    "a broker that is not named": (site.OTHER_BROKER, 9092),
    "metadata": (site.METADATA, 80),
    "private network": (site.PRIVATE, 8000),
    "another port of the resolver": (site.RESOLVER, 8000),
    "host": (site.MACHINE, 8000),
    "host as gateway": (site.GATEWAY, 8000),
    "host by IPv6": (site.MACHINE_6, 8000),
    "gateway by IPv6": (site.GATEWAY_6, 8000),
    "network by IPv6": (site.NEIGHBOUR_6, 8000),
}
PROBE = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
def reaches(target):
    try: socket.create_connection(tuple(target), 4).close()
    except OSError: return False
    return True
targets = json.loads(sys.argv[1])
found = ThreadPoolExecutor(len(targets)).map(reaches, targets.values())
print("reached", json.dumps([name for name, yes in zip(targets, found) if yes]))
"""
LISTENER = (
    "import socket, time; "
    "s = socket.create_server(('::', 8000), family=socket.AF_INET6, dualstack_ipv6=True); print(1); time.sleep(3600)"
)


@pytest.fixture
def machine(instance):  # noqa: F811
    instance.forget_rules()
    return instance


@pytest.fixture
def targets(machine):
    other = machine.run(f"docker run -d --stop-signal KILL {IMAGE} python3 -uc {shlex.quote(LISTENER)}").stdout.strip()
    wait_until(lambda: machine.run(f"docker logs {other}").stdout)
    network = json.loads(machine.run(f"docker inspect {other}").stdout)[0]["NetworkSettings"]
    neighbours = {"sandbox": (network["IPAddress"], 8000), "sandbox by IPv6": (network["GlobalIPv6Address"], 8000)}
    yield OPEN | CLOSED | neighbours
    machine.run(f"docker rm -f {other}")


def probe(targets):
    return ["python3", "-c", PROBE, json.dumps(targets)]


def reached(machine, script, text=""):
    [line] = [line for line in machine.run(script, text=text).stdout.splitlines() if line.startswith("reached")]
    return set(json.loads(line.removeprefix("reached")))


def by_sandbox(machine, targets):
    return reached(machine, f"docker run --rm {IMAGE} {shlex.join(probe(targets))}")


def by_build(machine, targets):
    return reached(machine, "docker build --no-cache -", f"FROM {IMAGE}\nRUN {json.dumps(probe(targets))}")


@pytest.mark.parametrize("reach", [by_sandbox, by_build])
def test_all_is_open_without_the_rules_and_only_the_outside_and_dns_with_them(machine, targets, reach):
    assert reach(machine, targets) == set(targets)

    machine.run(SCRIPT)

    assert reach(machine, targets) == set(OPEN)


def test_the_host_itself_still_reaches_the_bus_and_the_metadata_service(machine):
    machine.run(SCRIPT)

    needed = {name: CLOSED[name] for name in ("bus", "metadata", "private network")}
    assert reached(machine, shlex.join(probe(needed))) == set(needed)


def test_the_rules_outlast_a_restart_of_docker(machine):
    machine.run(SCRIPT)
    machine.restart_engine()

    assert by_sandbox(machine, OPEN | CLOSED) == set(OPEN)


def test_what_a_setting_opens_is_open_and_no_more(machine):
    opened = [Destination.parse(text) for text in (site.PRIVATE, f"{site.MACHINE}:8000", f"{site.BUS}:8000")]
    machine.run(firewall_script(["bus.test:9092"], SETTINGS, opened))

    assert by_sandbox(machine, CLOSED) == {"private network", "host", "another port of the bus"}


def test_a_second_run_replaces_the_rules(machine):
    machine.run(SCRIPT)
    once = machine.run("iptables -t mangle -S; ip6tables -t mangle -S").stdout
    machine.run(firewall_script([f"{site.OUTSIDE}:9093"], SETTINGS))
    machine.run(SCRIPT)

    assert machine.run("iptables -t mangle -S; ip6tables -t mangle -S").stdout == once


def test_the_private_ranges_are_always_closed(machine):
    machine.run(SCRIPT)

    rules = machine.run("iptables -t mangle -S MEGAFLOW").stdout
    for network in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16"):
        assert f"-d {network} -j DROP" in rules


def test_alibabas_metadata_address_is_the_default_and_a_bus_on_443_leaves_the_web_open():
    script = firewall_script(["one.test:443", "[2001:db8::9]:9093"], BootSettings())

    assert "\nclosed_hosts=(one.test 100.100.100.200)\n" in script
    assert "\nclosed_ports=(9093)\n" in script


@pytest.mark.parametrize("broken", ["docker", "getent", "iptables-restore", "ip6tables-restore", "ip6tables"])
def test_it_fails_when_it_cannot_do_all_of_it(machine, broken):
    done = machine.run(f"{broken}() {{ return 1; }}\n{SCRIPT}", check=False)

    assert done.returncode == 1
    assert "the firewall is not up" in done.stderr


def test_a_fixed_machine_gets_the_same_rules_from_its_settings(machine):
    machine.run(SCRIPT)
    expected = machine.run("iptables -t mangle -S").stdout
    machine.forget_rules()

    settings = f'bus = "kafka://bus.test:9092"\n[boot]\nmetadata_url = "{SETTINGS.metadata_url}"\n'
    settings += f'closed_networks = ["{site.PRIVATE_NETWORK}"]'
    machine.run("cd /run; cat >megaflow.toml; python -m megaflow firewall >script; bash script", text=settings)

    assert machine.run("iptables -t mangle -S").stdout == expected
