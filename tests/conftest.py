"""Fixtures that every test may use."""

import os
import signal

from hypothesis import settings

from tests.needs import pytest_addoption, pytest_collection_modifyitems, pytest_configure  # noqa: F401
from tests.services.browser import browser, dashboard, page  # noqa: F401
from tests.services.cli import megaflow, on_each_bus  # noqa: F401
from tests.services.docker import docker_engine  # noqa: F401
from tests.services.engines import real_transformers, real_vllm, tiny_model  # noqa: F401
from tests.services.extras import megaflow_with_extras, with_extras  # noqa: F401
from tests.services.fakes.alibaba_ecs import fake_ecs  # noqa: F401
from tests.services.harbor import harbor_complaints, harbor_python  # noqa: F401
from tests.services.kafka import kafka_cluster, kafka_url  # noqa: F401
from tests.services.local_images import image_store  # noqa: F401
from tests.services.model import model  # noqa: F401
from tests.services.s3 import s3_server  # noqa: F401
from tests.services.stand_ins import build_image, rollouts  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Root's tests start engines of their own, and must not find the machine's.
if not os.geteuid():
    os.environ["DOCKER_HOST"] = "unix:///dev/null/no-engine"

# A shell starts a background job with Ctrl-C ignored, which its children inherit, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
