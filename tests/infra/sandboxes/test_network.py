"""What a sandbox with the network reaches. All of it runs in private namespaces, against the tests' own servers."""

import json
import shlex
import shutil

import pytest
from pydantic import ValidationError

from megaflow.schemas.fleet_settings import HostSettings
from tests.services import unavailable
from tests.services.docker import IMAGE
from tests.services.instance import GATEWAY, MACHINE, NEIGHBOUR_6, OUTSIDE, instance  # noqa: F401

PRIVATE, METADATA, SLIRP_HOST = "10.9.9.9", "169.254.169.254", "10.0.2.2"

PROBE = """
import json, socket, sys
def reaches(address, device):
    try:
        host, _, port = address.rpartition(":")
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.settimeout(10)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
            probe.connect((host, int(port)))
        return True
    except OSError:
        return False
reached = [it for it in sys.argv[1:] if reaches(it, b"") or ("127." not in it and reaches(it, b"eth0"))]
try:
    socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    reached.append("packets")
except OSError:
    pass
print(json.dumps(reached))
"""

OWN_ADDRESS = f"import socket; s = socket.socket(type=2); s.connect(('{OUTSIDE}', 9)); print(s.getsockname()[0])"

HOST = """
import asyncio, json, sys
from megaflow.infra.sandboxes import docker, slirp
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Environment
from megaflow.wiring.sandboxes import open_runtime
from tests.infra.sandboxes.rig import pack, say, verdict_of

async def main(kind, image, opened, own_address, probe, tests, hidden, store):
    if hidden:
        docker.find_program = slirp.find_program = lambda _: None
    on_image = {"default_image": image, "images": {"store": store}} if kind != "local" else {}
    settings = Settings(host={"open_networks": opened}, home=store + "-home", **on_image)
    kind = kind.replace("images", "local")
    async with open_runtime(kind, settings, "test", "host") as runtime:
        sandbox, other = [await runtime.open(Environment(network=True), pack) for _ in range(2)]
        found = {}
        if probe:
            await say(other, "python3 -m http.server 8000 &>log & until : </dev/tcp/127.0.0.1/8000; do sleep .1; done")
            found["other"] = (await say(other, own_address)).strip() + ":8000"
            found["reached"] = json.loads(await say(sandbox, f"{probe} {found['other']}"))
        found["verdicts"] = [(await verdict_of(sandbox, it)).model_dump(include={"reward", "problem"}) for it in tests]
    print(json.dumps(found))

asyncio.run(main(*json.loads(sys.stdin.read())))
"""


@pytest.fixture(scope="module")
def host(instance, kind, request, tmp_path_factory):  # noqa: F811
    if not all(map(shutil.which, ("nft", "slirp4netns"))):
        unavailable("a sandbox's network needs nftables and slirp4netns")
    for address in (PRIVATE, METADATA):
        instance.add_neighbour(address)
    store = request.getfixturevalue("image_store").store if kind == "images" else tmp_path_factory.mktemp("store")

    def run(addresses=(), tests=(), opened=(), has_programs=True):
        probe = shlex.join(["python3", "-c", PROBE, *addresses]) if addresses else ""
        given = [kind, IMAGE, opened, shlex.join(["python3", "-c", OWN_ADDRESS]), probe, tests, not has_programs]
        given.append(str(store))
        script = f"cd {request.config.rootpath}; python -c {shlex.quote(HOST)}"
        return json.loads(instance.run(script, text=json.dumps(given)).stdout.splitlines()[-1])

    return run


def trying(address, reward=0):
    return f"(: </dev/tcp/{address}/8000); echo {reward} >/logs/verifier/reward.txt"


PUBLIC = [f"{OUTSIDE}:8000", "outside.test:8000"]
CLOSED = [f"{it}:8000" for it in (MACHINE, GATEWAY, PRIVATE, METADATA)]
NEVER = [f"{it}:8000" for it in ("127.0.0.1", SLIRP_HOST)]


def test_only_the_public_network_and_what_a_setting_names_is_in_reach(host):
    addresses = [*PUBLIC, *CLOSED, *NEVER, f"{NEIGHBOUR_6}:8000", f"{PRIVATE}:9092"]
    found = host(addresses, [trying(OUTSIDE), trying(METADATA), trying(PRIVATE)], opened=[f"{PRIVATE}:9092"])
    assert found["reached"] == [*PUBLIC, f"{PRIVATE}:9092"]
    assert [verdict["reward"] for verdict in found["verdicts"]] == [0, 0, None]
    assert "host.open_networks" in found["verdicts"][2]["problem"]


def test_with_everything_named_all_that_was_closed_answers(host, kind):
    found = host([*CLOSED, *NEVER], opened=["0.0.0.0/0"])
    assert found["reached"] == CLOSED + ([found["other"], "packets"] if kind == "docker" else [])


def test_tests_that_fail_after_trying_a_network_that_is_missing_give_no_reward(host):
    own_port = "echo >/dev/udp/127.0.0.1/9; getent ahosts localhost sandbox;" + trying("127.0.0.1")
    tests = [trying("outside.test"), trying(OUTSIDE), trying(OUTSIDE, reward=1), own_port]
    verdicts = host(tests=tests, has_programs=False)["verdicts"]
    assert [verdict["reward"] for verdict in verdicts] == [None, None, 1, 0]
    assert "tried a network that they were not given" in verdicts[0]["problem"]
    assert "apt install" in verdicts[0]["problem"]


@pytest.mark.parametrize("text", ["mirror.test", "10.0.0.1:0", "10.0.0.1:web", "127.0.0.1:8000", "::1"])
def test_a_setting_that_names_no_address_to_open_is_refused(text):
    with pytest.raises(ValidationError, match=f"open_networks(?s:.*){text}"):
        HostSettings(open_networks=[text])
