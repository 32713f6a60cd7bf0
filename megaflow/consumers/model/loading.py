"""Giving one replica other weights: drain, load, reset the prefix cache, resume, check."""

import asyncio
import math
import os
from pathlib import Path
from statistics import fmean

from megaflow.consumers.model.pool import POLL
from megaflow.consumers.model.replicas import Replica
from megaflow.consumers.model.weight_labels import WeightLabel
from megaflow.infra.engines import ModelError, TokenEngine
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.weights import Probe

ANY_IDS = list(range(100, 132))
AGREEMENT = 0.25
"""How far replicas' logprobs for the same weights may be apart. Half precision moves unlikely tokens' the most."""


async def load(
    replica: Replica, folder: Path, links: Path, label: WeightLabel, probe: Probe | None, is_shared: bool
) -> Probe:
    """Return what other replicas must make of these weights. After a failure its label keeps it from serving.

    An engine obeys any load, even one that a frozen gateway sends long after it lost the lead. So each load names a
    link of its own in `links`, and points all earlier ones at it: a late load then brings the weights on the label.
    """
    engine, before = replica.controls, replica.label
    assert engine and before

    if before.state != "loading":
        draining = {"state": "draining", "deployment": label.deployment, "model": label.model}
        await replica.relabel(before.model_copy(update=draining))
        await asyncio.sleep(1.5 * POLL if is_shared else 0)  # The other gateways see that, and send no more.
        await replica.idle.wait()
    await engine.pause()
    await asyncio.sleep(0.25 * POLL if is_shared else 0)  # They read the label after their last calls.

    loading = label.model_copy(update={"state": "loading"})
    await replica.relabel(loading)
    link = links / label.load
    await _point([link], folder)
    earlier = await asyncio.to_thread(lambda: [it for it in links.glob("[!.]*") if it != link])
    await _check_label(replica, loading)  # Only now is it sure that those are earlier.
    await _point(earlier, link)
    await engine.load(link)
    await engine.reset_cache()
    await engine.resume()

    measured = await _check(engine, probe)
    await _check_label(replica, loading)
    await replica.relabel(label)
    return measured


async def _point(links: list[Path], target: Path) -> None:
    def point(link: Path) -> None:
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(f".{link.name}-{target.name}")
        draft.symlink_to(os.path.relpath(target, link.parent))
        draft.replace(link)

    try:
        for link in links:
            await asyncio.to_thread(point, link)
    except OSError as error:
        raise ModelError(Cause.MODEL_REJECTED, f"cannot make a symbolic link in weights_dir: {error}") from None


async def _check_label(replica: Replica, label: WeightLabel) -> None:
    if await replica.read_label() != label:
        raise ModelError(Cause.MODEL_UNAVAILABLE, f"{replica.url} restarted, or another gateway took it over")


async def _check(engine: TokenEngine, probe: Probe | None) -> Probe:
    ids = probe.ids if probe else ANY_IDS
    logprobs = await engine.score(ids)
    if len(logprobs) != len(ids) - 1 or not all(map(math.isfinite, logprobs)):
        raise ModelError(Cause.MODEL_REJECTED, "with these weights, the logprobs are not finite numbers")
    if probe is None:
        return Probe(ids=ids, logprobs=logprobs, tolerance=AGREEMENT)

    gap = fmean(abs(ours - theirs) for ours, theirs in zip(logprobs, probe.logprobs, strict=True))
    if gap > probe.tolerance:
        raise ModelError(Cause.MODEL_REJECTED, f"the probe's logprobs are off by {gap:.3g}, over {probe.tolerance:g}")
    return probe
