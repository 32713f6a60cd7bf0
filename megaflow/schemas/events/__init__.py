"""Every event, in one module for each topic. The envelope that carries them is in `envelope`."""

from megaflow.schemas.events.base import *  # noqa: F403
from megaflow.schemas.events.calls import *  # noqa: F403
from megaflow.schemas.events.control import *  # noqa: F403
from megaflow.schemas.events.dead_letters import *  # noqa: F403
from megaflow.schemas.events.heartbeats import *  # noqa: F403
from megaflow.schemas.events.hosts import *  # noqa: F403
from megaflow.schemas.events.instances import *  # noqa: F403
from megaflow.schemas.events.rates import *  # noqa: F403
from megaflow.schemas.events.requests import *  # noqa: F403
from megaflow.schemas.events.results import *  # noqa: F403
from megaflow.schemas.events.rollouts import *  # noqa: F403
from megaflow.schemas.events.slots import *  # noqa: F403
