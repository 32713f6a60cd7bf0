"""`quota` changes and prints the queues' limits and the models' rates."""

from typing import Annotated, Any

from pydantic import ValidationError
from typer import Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find
from megaflow.cli.money import dollars
from megaflow.cli.terminal import print_table, say, say_json, tell
from megaflow.consumers.model.rate_limits import change_rate
from megaflow.projections.monitor import Monitor
from megaflow.projections.quotas import Standing, standing
from megaflow.projections.status import workers
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import SLOTS
from megaflow.wiring.monitor import open_monitor

Change = dict[str, Any]


@o.setting_flags("queue", "model")
async def quota(
    settings: Settings,
    flags: dict[str, Any],
    at_once: Annotated[
        str | None, Option("--concurrency", metavar="N|none", help="The most rollouts at once in the queue.")
    ] = None,
    spend: Annotated[str | None, Option(metavar="DOLLARS|none", help="What the queue may spend in all.")] = None,
    reset_spent: Annotated[bool, Option("--reset-spent", help="Count the queue's spending from 0 again.")] = False,
    total: Annotated[
        str | None, Option("--total-concurrency", metavar="N|none", help="The most rollouts at once in all queues.")
    ] = None,
    requests: Annotated[
        str | None, Option("--requests-per-minute", metavar="N|none", help="The model's calls, over all gateways.")
    ] = None,
    tokens: Annotated[
        str | None, Option("--tokens-per-minute", metavar="N|none", help="The model's tokens, over all gateways.")
    ] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Use the log and the queue of this run.")] = None,
    as_json: o.Json = False,
) -> int:
    of_queue = _parse(e.Quota, "concurrency", at_once) | _parse(e.Quota, "spend", spend)
    of_total = _parse(e.Quota, "concurrency", total, "total_")
    of_model = _parse(e.RateSet, "requests_per_minute", requests) | _parse(e.RateSet, "tokens_per_minute", tokens)
    if of_model and not 0 < len(settings.model or "") <= 300:
        raise BadInput("say which model the rate is for, with --model and a name of at most 300 characters")
    if "queue" in flags and of_total and not (of_queue or reset_spent):
        raise BadInput("--total-concurrency is for all queues together: for one queue, give --concurrency")

    log = None if run is None else (await find(settings, run, runs=True)).log
    async with open_monitor(settings, log) as monitor:
        stream = monitor.stream
        if of_queue or reset_spent:
            queue = _queue_of(monitor, run) if run and "queue" not in flags else settings.queue
            await _change_queue(monitor, queue, of_queue | {"resets_spent": reset_spent})
        if of_total:
            await stream.post(SLOTS, "quotas", e.QuotaSet(**of_total))
        if of_model and settings.model:
            await change_rate(stream, settings.model, of_model)
        await monitor.catch_up()
        now, are_up = await standing(monitor), await workers(stream)

    if as_json:
        say_json(now.model_dump_json())
    else:
        _print(now)
    if not (are_up or settings.bus or run):
        tell("no worker is up on this home's shared log; a `megaflow run` has its own limits, which --run names")
    if any(it.quota.spend for it in now.queues.values()) and not _is_anything_priced(now, are_up, settings):
        tell(
            "warning: nothing seems to have a price, so a quota on spending cannot stop anything: "
            "give the gateways [models.NAME.prices], or the hosts [host] price"
        )
    return 0


def _parse(limits: type[e.Quota | e.RateSet], name: str, text: str | None, prefix: str = "") -> Change:
    if text is None:
        return {}
    try:
        return {name: None if text.lower() == "none" else getattr(limits.model_validate({name: text}), name)}
    except ValidationError as error:
        flag = (prefix + name).replace("_", "-")
        raise BadInput(f"--{flag} takes a number or 'none': {error.errors()[0]['msg']}") from None


def _queue_of(monitor: Monitor, run: str) -> str:
    queues = list(monitor.index.queues(run))
    if queues[1:]:
        raise BadInput(f"the run {run!r} is in the queues {', '.join(queues)}: choose one with --queue")
    return queues[0]


async def _change_queue(monitor: Monitor, queue: str, change: Change) -> None:
    if queue not in await monitor.stream.queues():
        tell(f"there is no queue {queue!r} yet, so this waits for it")
    before = (await monitor.folds.ledger()).quotas.get(queue, e.Quota())
    keeps = [name for name in e.Quota.model_fields if name not in change]  # Another command may be changing them.
    await monitor.stream.post(SLOTS, "quotas", e.QuotaSet(**dict(before) | change | {"keeps": keeps}, queue=queue))


def _is_anything_priced(now: Standing, are_up: dict[str, e.Heartbeat], settings: Settings) -> bool:
    """Gateways do not say what prices they have, so our own settings stand in for theirs."""
    return (
        any(queue.spent for queue in now.queues.values())
        or any(beat.price or beat.shapes for beat in are_up.values())
        or any(endpoint.prices for endpoint in settings.models.values())
        or bool(not are_up and (settings.host.price or settings.fleet))
    )


def _print(now: Standing) -> None:
    rows = [
        (
            queue,
            _number(it.limit, "as set"),
            str(it.held),
            _number(it.quota.concurrency),
            dollars(it.spent),
            "-" if it.quota.spend is None else dollars(it.quota.spend),
        )
        for queue, it in now.queues.items()
    ]
    rows.append(("(all queues)", _number(now.total.limit), str(now.total.held), _number(now.total.quota), "", ""))
    print_table(("queue", "limit", "held", "concurrency quota", "spent", "spend quota"), rows)
    if not now.rates:
        say("models have the rates of the gateways' settings")
        return
    rates = [
        (model, _number(it.requests_per_minute, "as set"), _number(it.tokens_per_minute, "as set"))
        for model, it in now.rates.items()
    ]
    say("")
    print_table(("model", "requests a minute", "tokens a minute"), rates)


def _number(number: int | None, otherwise: str = "-") -> str:
    return otherwise if number is None else str(number)
