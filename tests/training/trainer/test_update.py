"""The trainer's update, against verl's own GSPO loss on an unsharded model that reads one sample at a time."""

import json
from pathlib import Path

import pytest

from tests.services.engines import run_with_torch
from tests.services.verl import verl_python

pytestmark = pytest.mark.real_model

HERE = Path(__file__).parent
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
ON_TWO_RANKS = {
    "two-ranks": {"pass_tokens": 120},
    "each-rollout-alone": {"pass_tokens": 1},
    "resumed-on-fewer-ranks": {"steps": 1},
}
ON_ONE_RANK = {"one-rank": {}, "resumed-on-fewer-ranks": {}}


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    for launcher, runs in ((TWO_RANKS, ON_TWO_RANKS), ([], ON_ONE_RANK | {"frozen": {"frozen_layers": 1}})):
        changes = [{"weights": str(tiny_model), "output": str(folder / name), **it} for name, it in runs.items()]
        run_with_torch(*launcher, HERE / "ours.py", json.dumps(changes))

    printed = run_with_torch(HERE / "theirs.py", tiny_model, *folder.iterdir(), python=verl_python())
    return json.loads(printed.splitlines()[-1]) | {"folder": folder}


def test_the_loss_and_its_gradients_are_verls_with_both_clips_at_work(results):
    found = results["tensors"]
    assert min(found["clipped"]) >= 3
    assert sum(found["clipped"]) < 48
    assert found["losses"][0] == pytest.approx(found["losses"][1], rel=1e-6)
    assert found["gradients"][0] == pytest.approx(found["gradients"][1], rel=1e-6)


@pytest.mark.parametrize("name", ON_TWO_RANKS | ON_ONE_RANK)
def test_two_steps_give_the_plain_update_however_the_work_is_cut_up(results, name):
    for step, wanted in enumerate(results["steps"], 1):
        outcome = json.loads((results["folder"] / name / f"{step}.json").read_text())
        assert 0 < outcome["clipped"] < 1
        assert {key: outcome[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert results["weights"][name]["error"] < 1e-3


def test_tied_embeddings_are_exported_under_both_names(results):
    assert all(found["has_head"] for found in results["weights"].values())


def test_the_embeddings_and_the_frozen_layers_stay_as_they_were(results):
    unmoved = results["weights"]["frozen"]["unmoved"]
    assert {".".join(name.split(".")[:3]) for name in unmoved} == {"model.embed_tokens.weight", "model.layers.0"}
    assert len(unmoved) == 10
