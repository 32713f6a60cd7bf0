"""Prints the tables of docs/reference/simulate.md: how the cost of 2,000 tasks moves with settings and inputs."""

import asyncio

from megaflow.schemas.settings import Settings
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.policies import PolicyComparison

TASKS = 2000
CORE_PRICE, GIGABYTE_PRICE = 0.02831, 0.004593
"""An hour's, solved from the prices of the paper's two machines."""

PACKINGS = [
    # Cores, GB, cpu_overcommit, memory_overcommit, declared CPUs, declared MB
    (8, 16, 2, 1, 4, 8192),
    (8, 32, 2, 1, 4, 8192),
    (8, 128, 6, 1, 4, 8192),
    (8, 16, 3, 2.8, 4, 8192),
    (8, 16, 3, 3.4, 4, 8192),
    (8, 32, 5.5, 3, 4, 8192),
    (8, 32, 6, 3.2, 4, 8192),
    (8, 32, 7, 3.7, 4, 8192),
    (8, 32, 3, 1, 2, 4096),
    (8, 32, 3, 1.6, 2, 4096),
    (8, 32, 3, 1, 2, 2560),
]
SIZED = ("declared_cpus", "declared_memory_mb", "used_cpus", "burst_cpus", "used_memory_mb")
CHANGES = [
    *({"seed": seed} for seed in (1, 2, 3)),
    *({"rollout_spread": spread} for spread in (0.2, 0.6)),
    *({"used_cpus": cpus} for cpus in (0.4, 0.8)),
    {"burst_cpus": 4},
    {"used_memory_mb": 2400},
    {"rollouts_per_image": 1},
    {"rollouts_per_image": 1, "instance_mbps": 1000},
]
MEASURED_IMAGES = {
    "docker": {"image_mb": 261, "next_image_mb": 17.3, "open_seconds": 0.3},
    "local": {"image_mb": 245, "next_image_mb": 4.2, "open_seconds": 0.02},
}
"""From `benchmarks.images` and `benchmarks.first_action`."""


async def print_row(label, inputs, settings=None, policy=PolicyComparison.megaflow):
    comparison = PolicyComparison(inputs, settings or Settings(), TASKS)
    ours, paper = await policy(comparison), await comparison.paper()
    rebuilds, longer = ours.evictions + ours.interruptions, ours.minutes / paper.minutes - 1
    print(
        f"| {label} | ${ours.cost_per_task:.3f} | {longer:+.1%} | {rebuilds:,} | {ours.failed} | {ours.over_limit} |",
        flush=True,
    )


async def main():
    print("Simulated: cost of a task, time against the paper's policy, rebuilds, failed, over their memory limit")
    for cores, gigabytes, cpu, memory, cpus, memory_mb in PACKINGS:
        kind = {"cpus": cores, "memory_mb": 1024 * gigabytes, "price": cores * CORE_PRICE + gigabytes * GIGABYTE_PRICE}
        settings = Settings(
            fleet={"cloud": "local", "types": {"only": kind}, "max_instances": TASKS},
            host={"cpu_overcommit": cpu, "memory_overcommit": memory},
        )
        label = f"{cpus}, {memory_mb / 1024:g} GB | {cores}, {gigabytes} GB | {cpu}, {memory}"
        await print_row(label, Inputs(declared_cpus=cpus, declared_memory_mb=memory_mb), settings)

    usual = Inputs().model_dump(include=set(SIZED))
    for scale in (0.25, 0.5, 1, 1.5, 2):
        sizes = {name: value * scale for name, value in usual.items()}
        await print_row(f"{scale:g} times", Inputs(**sizes | {"declared_memory_mb": int(sizes["declared_memory_mb"])}))
    for change in CHANGES:
        await print_row(", ".join(f"`{name} = {value}`" for name, value in change.items()), Inputs(**change))
    for kind, sizes in MEASURED_IMAGES.items():
        label = f"`{kind}` | {', '.join(map(str, sizes.values()))}"
        await print_row(label, Inputs(rollouts_per_image=1, projects=6, **sizes))
    for rate in (0.05, 0.2, 0.5):
        await print_row(f"spot, {rate}", Inputs(interruptions_per_hour=rate), policy=PolicyComparison.spot)


if __name__ == "__main__":
    asyncio.run(main())
