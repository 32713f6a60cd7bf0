from pathlib import Path

import pytest

from megaflow.schemas.errors import BadInput
from megaflow.wiring.settings import load_settings

OPENAI = "https://api.openai.com/v1"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {})


def test_flags_win_over_variables_which_win_over_the_file(monkeypatch):
    Path("megaflow.toml").write_text("samples = 2\nconcurrency = 2\nmax_steps = 2\n[sampling]\ntop_p = 0.5\n")
    monkeypatch.setenv("MEGAFLOW_CONCURRENCY", "3")
    monkeypatch.setenv("MEGAFLOW_MAX_STEPS", "3")

    settings = load_settings({"max_steps": 4, "sampling": {"temperature": 1}})

    assert (settings.samples, settings.concurrency, settings.max_steps) == (2, 3, 4)
    assert (settings.sampling.top_p, settings.sampling.temperature) == (0.5, 1)


def test_a_file_as_people_save_it_reads_like_a_clean_one():
    Path("megaflow.toml").write_bytes(b'\xef\xbb\xbf\r\nMax-Steps = 7\r\n[Models.Big]\r\nBase_URL = "http://a/v1/"\r\n')

    settings = load_settings({})

    assert (settings.max_steps, settings.endpoint_of("Big").base_url) == (7, "http://a/v1")


def test_an_empty_key_is_like_none(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-default")

    assert load_settings({"api_key": "", "base_url": OPENAI}).api_key.get_secret_value() == "sk-default"


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ({"base_url": OPENAI}, "of-openai"),
        ({"base_url": "https://EU.api.openai.com/v1", "engine": "responses"}, "of-openai"),
        ({"base_url": "https://api.anthropic.com/v1"}, "of-anthropic"),
        ({"base_url": "http://localhost:8000/v1", "api_key": "my-own"}, "my-own"),
        ({"base_url": "http://localhost:8000/v1"}, None),
        ({"base_url": "https://example.com/v1", "engine": "anthropic"}, None),
        ({"base_url": "http://api.openai.com/v1"}, None),
        ({"base_url": "https://api.openai.com.example.com/api.openai.com"}, None),
        ({"base_url": f"{OPENAI},https://example.com/v1"}, None),
        ({}, None),
    ],
)
def test_a_providers_key_goes_only_to_that_provider(monkeypatch, flags, key):
    monkeypatch.setenv("OPENAI_API_KEY", "of-openai")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "of-anthropic")

    found = load_settings(flags).api_key

    assert (found and found.get_secret_value()) == key


def test_the_default_key_is_not_sent_to_a_listed_models_endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-default")
    settings = load_settings({"base_url": OPENAI, "models": {"other": {"base_url": "http://b/v1"}}})

    assert settings.endpoint_of("any").api_key.get_secret_value() == "sk-default"
    assert settings.endpoint_of("other").api_key is None


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("concurency = 2", "concurency"),
        ("concurrency = 0", "concurrency"),
        ("concurrency = ", "megaflow.toml.*line 1|megaflow.toml.*end of document"),
        ('base_url = "http://me:hunter2@a/v1"', "base_url"),
        ("[sampling.extra_body]\nstream = true", "extra_body.*stream"),
        ('[sampling.extra_body]\napi_key = "hunter2"', "extra_body.*api_key"),
    ],
)
def test_a_bad_setting_is_named_and_its_value_is_not(text, complaint):
    Path("megaflow.toml").write_text(text)

    with pytest.raises(BadInput, match=complaint) as raised:
        load_settings({})

    assert "hunter2" not in str(raised.value)


def test_the_users_own_names_keep_their_spelling():
    Path("megaflow.toml").write_text(
        '[Image-Mirrors]\n"My-org/" = "mirror/"\n'
        '[fleet]\ncloud = "local"\n[fleet.Types."ecs.u1-c1m4.Large"]\nCPUs = 2\nMemory-MB = 8192\nprice = 1\n'
    )

    settings = load_settings({})

    assert settings.image_mirrors == {"My-org/": "mirror/"}
    assert settings.fleet.types["ecs.u1-c1m4.Large"].memory_mb == 8192
