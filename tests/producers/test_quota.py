"""Changes to different limits, made at the same moment, all hold."""

import asyncio
import json

from megaflow.cli.quota import quota
from megaflow.projections.deployment_state import DeploymentState
from megaflow.schemas.settings import Settings


async def test_simultaneous_changes_to_one_queue_and_one_model_all_hold(tmp_path, capsys, monkeypatch):
    settings, both, ledger = Settings(home=tmp_path, model="policy"), asyncio.Barrier(2), DeploymentState.ledger

    def run(**limits):
        nothing = dict.fromkeys(["at_once", "spend", "total", "requests", "tokens", "run"])
        return quota(settings, {}, reset_spent=False, as_json=True, **nothing | limits)

    async def read_together(self):
        found = await ledger(self)
        await both.wait()
        return found

    await run(at_once="1", spend="1", requests="1", tokens="1")
    with monkeypatch.context() as patch:
        patch.setattr(DeploymentState, "ledger", read_together)
        await asyncio.gather(run(at_once="7", requests="60"), run(spend="none", tokens="900"))
    await run()

    now = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert now["queues"]["default"]["quota"] == {"concurrency": 7, "spend": None}
    assert now["rates"]["policy"] == {"requests_per_minute": 60, "tokens_per_minute": 900}
