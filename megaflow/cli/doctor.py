"""`doctor` tries each part for real, and says what is wrong with those that fail."""

import asyncio
from collections.abc import Awaitable

from megaflow.cli import options as o
from megaflow.cli.terminal import one_line, say
from megaflow.domain.rollout.agents.bash import TOOL
from megaflow.infra.archives import pack
from megaflow.infra.scaffolds.kits import find_micromamba
from megaflow.projections.status import workers
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.files import Files
from megaflow.schemas.fleet_settings import FleetSettings
from megaflow.schemas.models import Call, Prompt, Reply, Sampling
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Environment
from megaflow.wiring.clouds import open_cloud
from megaflow.wiring.deployment import connect, open_blobs
from megaflow.wiring.models import open_engines, open_remote_gateway
from megaflow.wiring.sandboxes import installed_kinds, open_runtime


@o.setting_flags("sandbox", *o.ENDPOINT)
async def doctor(settings: Settings) -> int:
    passed = [await _check("blobs", _blobs(settings)), await _check("bus", _bus(settings))]

    kinds = [settings.sandbox] if settings.sandbox else installed_kinds()
    fleet = settings.fleet
    is_host = not fleet or (fleet.cloud == "local" and not fleet.docker_hosts)
    sandboxes = [await _check(kind, _sandbox(settings, kind), is_needed=is_host and len(kinds) == 1) for kind in kinds]
    passed.append(any(sandboxes) or not is_host)
    if is_host and not any(sandboxes) and len(kinds) > 1:
        _line("FAIL", "sandbox", "a host needs Docker or bubblewrap")
    if fleet:
        passed.append(await _check("cloud", _cloud(settings, fleet)))
    await _check("agents", _installer(settings), is_needed=False)

    models = dict.fromkeys([*filter(None, [settings.model]), *settings.models])
    passed += [await _check("model", _model(settings, model)) for model in models]
    if not models:
        _line("--", "model", "none is named; the oracle and nop agents need none")
    return 0 if all(passed) else 1


async def _check(part: str, attempt: Awaitable[str], is_needed: bool = True) -> bool:
    try:
        _line("ok", part, await attempt)
    except MegaFlowError as error:
        _line("FAIL" if is_needed else "--", part, str(error))
        return False
    return True


def _line(verdict: str, part: str, text: str) -> None:
    say(f"{verdict:<5} {part:<8} {one_line(text)}")


async def _blobs(settings: Settings) -> str:
    async with open_blobs(settings) as blobs:
        await blobs.put("doctor", b"written by megaflow doctor")
        await blobs.delete("doctor")
        return f"{blobs.locate('doctor').removesuffix('/doctor')} can be written"


async def _bus(settings: Settings) -> str:
    async with connect(settings) as deployment:
        roles = sorted({role for beat in (await workers(deployment.stream)).values() for role in beat.roles})
    return f"{settings.bus or f'the embedded log in {settings.home}'}; workers up: {', '.join(roles) or 'none'}"


async def _sandbox(settings: Settings, kind: SandboxKind) -> str:
    async with open_blobs(settings) as blobs, open_runtime(kind, settings, "doctor", "doctor") as runtime:
        sandbox = await runtime.open(Environment(), lambda files: pack(files, blobs))
        outcome = await sandbox.run("python3 --version", 30)
        await sandbox.run("sleep 600 &", 30)  # With a process left, the tests need mounts of their own.
        async with sandbox.for_verifier(await pack(Files(text={"test.sh": ""}), blobs), None) as verifier:
            await verifier.run_apart(":", 30, {})
        gaps = await runtime.gaps()
    python = outcome.output if outcome.exit_code == 0 else "no python3, which the examples need"
    return "; ".join([f"a sandbox ran, and has {python.strip()}", *gaps])


async def _cloud(settings: Settings, fleet: FleetSettings) -> str:
    async with connect(settings) as deployment, open_cloud(settings, deployment.stream.bus.identity) as cloud:
        count = len(await cloud.instances())
    return f"the {fleet.cloud} cloud lists this deployment's instances: {count}; no launch was tried"


async def _installer(settings: Settings) -> str:
    return f"{find_micromamba()} installs scaffolds in {settings.scaffolds_dir}"


async def _model(settings: Settings, model: str) -> str:
    prompt = Prompt(messages=[{"role": "user", "content": "Say hi."}], tools=[TOOL])
    try:
        async with asyncio.timeout(settings.model_timeout):
            replies = await _replies(settings, Call(model=model, prompt=prompt, sampling=Sampling(max_tokens=16)))
    except TimeoutError:
        raise MegaFlowError(f"{model} gave no answer within model_timeout, {settings.model_timeout:g} s") from None
    ids = "its token ids" if all(reply.tokens for reply in replies) else "no token ids, so it cannot be trained"
    return f"{model} answered a request with a tool, and gave {ids}"


async def _replies(settings: Settings, call: Call) -> list[Reply]:
    """The gateway's, if the settings name one, or else each replica's."""
    if settings.gateway_url:
        async with open_remote_gateway(settings) as gateway:
            return [(await gateway.answer(call)).reply]
    settings.refuse_model(call.model)
    endpoint = settings.endpoint_of(call.model)
    assert endpoint
    async with open_engines() as engine_at:
        engines = [engine_at(endpoint, url, endpoint.served_as or call.model) for url in endpoint.urls]
        return [await engine.chat(call.prompt, call.sampling) for engine in engines]
