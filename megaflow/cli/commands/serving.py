"""The flags of the commands that run or set up workers and engines."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Context, Option, Typer

from megaflow.cli import options as o
from megaflow.cli.commands import call

app = Typer()


class Role(StrEnum):
    scheduler = "scheduler"
    agent = "agent"
    host = "host"
    gateway = "gateway"
    fleet = "fleet"


class Server(StrEnum):
    transformers = "transformers"
    vllm = "vllm"
    sglang = "sglang"


@app.command()
def up(
    context: Context,
    concurrency: o.Concurrency = None,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    capacity: o.Capacity = None,
    model: o.WorkerModel = None,
    base_url: o.BaseUrl = None,
    engine: o.Engine = None,
    address: o.Address = "127.0.0.1",
    port: o.GatewayPort = None,
    metrics: o.Metrics = None,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Run every worker, in one process. With a fleet in the settings, that takes the host's place."""
    call(context, "serve.serve")


@app.command()
def worker(
    context: Context,
    role: Annotated[Role, Argument(metavar="ROLE", help="scheduler, agent, host, gateway or fleet.")],
    concurrency: o.Concurrency = None,
    sandbox: o.Sandbox = None,
    default_image: o.DefaultImage = None,
    capacity: o.Capacity = None,
    model: o.WorkerModel = None,
    base_url: o.BaseUrl = None,
    engine: o.Engine = None,
    address: o.Address = "127.0.0.1",
    port: o.GatewayPort = None,
    metrics: o.Metrics = None,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Run one worker. SIGTERM drains it."""
    call(context, "serve.serve")


@app.command()
def engine(
    context: Context,
    kind: Annotated[Server, Argument(metavar="KIND", help="transformers, which needs no GPU, vllm or sglang.")],
    name: Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- FLAGS...]", help="The server's own.")] = None,
    address: o.Address = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 8000,
    verbose: o.Verbose = False,
) -> None:
    """Serve a model with token ids and weight updates turned on."""
    context.params["arguments"] = list(arguments or ())
    call(context, "engine.engine")


@app.command()
def weights(
    context: Context,
    name: Annotated[str, Argument(metavar="MODEL", help="The name that runs know the model by.")],
    path: Annotated[str, Argument(metavar="PATH", help="A checkpoint's folder, or its s3:// URL.")],
    version: Annotated[int, Option(metavar="N", help="Higher than the one that is live.")],
    rollback: Annotated[bool, Option("--rollback", help="Go back to it: later versions are abandoned.")] = False,
    run: Annotated[str | None, Option(metavar="RUN", help="On the embedded log, the `run` that is to get it.")] = None,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Publish new weights, and wait until they serve. Exits 1 if they are refused."""
    call(context, "weights.weights")


@app.command()
def install(
    context: Context,
    names: Annotated[list[str], Argument(metavar="AGENT...", help="Scaffolds, such as mini-swe-agent.")],
    verbose: o.Verbose = False,
) -> None:
    """Install scaffolds on this machine now. Otherwise a host does it for their first rollout."""
    call(context, "install.install")


@app.command()
def firewall(context: Context, bus: o.Bus = None, verbose: o.Verbose = False) -> None:
    """Print the script, for root to run, that keeps a host's sandboxes from the bus and the private network."""
    call(context, "firewall.firewall")


@app.command()
def doctor(
    context: Context,
    sandbox: o.Sandbox = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    engine: o.Engine = None,
    home: o.Home = None,
    bus: o.Bus = None,
    verbose: o.Verbose = False,
) -> None:
    """Check the bus, the blob store, the sandboxes, the cloud and the model."""
    call(context, "doctor.doctor")
