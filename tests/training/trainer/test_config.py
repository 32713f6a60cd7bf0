"""What `megaflow train` refuses. Torch is not installed here, so none of it needs torch."""

import pytest

from megaflow.schemas.errors import BadInput
from megaflow.training.trainer.config import read_config
from tests.builders import write_task

LEAST = 'model = "policy"\ntasks = ["task"]\nsteps = 2\noutput = "out"\n'


def test_the_defaults_are_the_papers_recipe(tmp_path):
    (tmp_path / "train.toml").write_text(LEAST, encoding="utf-8-sig")
    it = read_config(tmp_path / "train.toml")
    assert (it.groups, it.samples, it.minibatch, it.epochs, it.learning_rate) == (64, 16, 64, 2, 1e-6)
    assert (it.clip_low, it.clip_high, it.unsubmitted_penalty, it.drop_flat) == (2e-4, 4e-4, 0.5, True)


@pytest.mark.parametrize(("more", "bound"), [("ahead = 3", 3), ("ahead = 3\nmax_staleness = 4", 4), ("ahead = 0", 0)])
def test_the_feed_is_given_the_staleness_bound_or_else_ahead(tmp_path, more, bound):
    (tmp_path / "train.toml").write_text(LEAST + more)
    assert read_config(tmp_path / "train.toml").feed_options["max_staleness"] == bound


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train.toml").write_text(LEAST.replace('"out"', '"~/out"'))
    assert read_config(tmp_path / "train.toml").output == str(tmp_path / "out")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("lr = 1e-6", "lr: Extra inputs"),
        ("samples = 1", "samples: .* 2"),
        ("learning_rate = nan", "learning_rate: .*finite"),
        ("temperature = 0", "temperature: .*greater than 0"),
        ("epochs = true", "epochs: .*integer"),
        ("[evaluation]\nevery = 5", "evaluation.tasks: Field required"),
        ("[settings.sampling]\ntemperature = 0.5", "give it at the top"),
        ("[settings]\nsamples = 4", "settings.samples: the trainer sets this"),
        ("ahead = 2\nmax_staleness = 1", "max_staleness: .*at least ahead"),
        ("groups = ", ".*line 5"),
    ],
)
def test_a_bad_field_is_named_with_its_file(tmp_path, more, cause):
    (tmp_path / "train.toml").write_text(f"{LEAST}{more}\n")
    with pytest.raises(BadInput, match=f"train.toml: .*{cause}"):
        read_config(tmp_path / "train.toml")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ('[settings]\nengine = "vlm"', "train.toml: settings: engine: Input should be"),
        ('[evaluation]\ntasks = ["task"]', "'task' is not held out"),
        ('[evaluation]\ntasks = ["absent"]', "absent: no such file"),
    ],
)
def test_bad_settings_and_tasks_stop_the_command_before_it_starts_ranks(megaflow, tmp_path, more, cause):
    write_task(tmp_path / "task")
    (tmp_path / "train.toml").write_text(LEAST + more)
    done = megaflow("train", "train.toml", "--ranks", 2)
    assert (done.returncode, done.err.count("\n")) == (2, 1)
    assert cause in done.err
    assert not (tmp_path / "out").exists()
