"""Reading a Harbor task's compose file."""

import pytest

FILE = "environment/docker-compose.yaml"

SHOP = """\
version: "3.9"
x-small: &small
  cpus: 0.5
  mem_limit: 256m
services:
  main:
    working_dir: /srv
    environment:
      - API=http://api:${PORT}
      - PORT
      - MODE=${MODE:-slow}
    depends_on:
      api: {condition: service_healthy}
  api:
    <<: *small
    build: {context: ./api, dockerfile: prod.docker}
    command: serve --name 'the shop' $$HOME
    user: 1000
    expose: [8000]
    depends_on: [db]
    healthcheck:
      test: [CMD, probe, two words]
      interval: 500ms
      start_period: 1m30s
      retries: 5
  db:
    image: postgres:17
    environment: {MASK: 010, DURABLE: no, SPAN: 22:22}
    deploy: {resources: {limits: {memory: 1G}}}
    privileged: false
"""


@pytest.fixture
def write_compose(write_task):
    def write(text, name="hello", **more):
        files = {"task.toml": '[environment.env]\nPORT = "8000"', "environment/Dockerfile": "FROM debian"}
        return write_task(files | {"environment/api/prod.docker": "FROM python", FILE: text} | more, name=name)

    return write


def test_services_become_sidecars_in_the_order_of_their_needs(write_compose, one, monkeypatch):
    monkeypatch.setenv("MODE", "from the submitter")

    environment = one(write_compose(SHOP)).task.environment

    assert (environment.workdir, environment.build.text["Dockerfile"]) == ("/srv", "FROM debian")
    assert environment.variables == {"API": "http://api:8000", "PORT": "8000", "MODE": "slow"}
    assert [sidecar.model_dump(exclude_defaults=True) for sidecar in environment.sidecars] == [
        {
            "name": "db",
            "image": "postgres:17",
            "variables": {"MASK": "010", "DURABLE": "no", "SPAN": "22:22"},
            "memory_mb": 1024,
        },
        {
            "name": "api",
            "build": {"text": {"Dockerfile": "FROM python", "prod.docker": "FROM python"}},
            "command": ["serve", "--name", "the shop", "$HOME"],
            "user": "1000",
            "healthcheck": {"command": "probe 'two words'", "interval": 0.5, "start_period": 90, "retries": 5},
            "cpus": 0.5,
            "memory_mb": 256,
        },
    ]


def test_a_file_saved_on_windows_reads_like_a_clean_one(write_compose, one):
    saved = SHOP.replace("services", "Services").replace("image", "IMAGE").replace("main", "Main").replace("db", "DB")
    saved = "\ufeff\r\n" + saved.replace("\n", "\r\n\r\n")

    clean, windows = (one(write_compose(text, name)).task.environment for name, text in {"a": SHOP, "b": saved}.items())

    assert (windows.sidecars, windows.variables) == (clean.sidecars, clean.variables)


def test_main_as_early_releases_spelled_it_out_asks_for_nothing(write_compose, one):
    text = """
    services:
      main:
        build: {context: "${CONTEXT_DIR}"}
        image: ${MAIN_IMAGE_NAME}
        command: [sh, -c, sleep infinity]
        volumes:
          - ${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}
        deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
    """

    environment = one(write_compose(text)).task.environment

    assert environment.model_dump(exclude_defaults=True).keys() == {"build", "network", "variables"}


def test_a_compose_file_under_another_name_is_data(write_task, one):
    files = {"environment/docker-compose.yml": "services:\n  web:\n    privileged: true\n"}

    environment = one(write_task(files)).task.environment

    assert (list(environment.files.text), environment.sidecars) == (["docker-compose.yml"], [])


@pytest.mark.parametrize("service", ["main", "db"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("privileged: true", "privileged: refused, because it would reach the host"),
        ("cap_add: [SYS_ADMIN]", "cap_add: refused, because it would reach the host"),
        ("pid: host", "pid: refused, because it would reach the host"),
        ("devices: [/dev/example]", "devices: refused, because it would reach the host"),
        ("build: {context: ., network: host}", "build.network: refused, because it would reach the host"),
        ("network_mode: host", "network_mode: refused"),
        ("volumes: ['./data:/data']", "volumes: mounts and volumes are refused"),
        ("volumes: [{type: bind, source: ./data, target: /data}]", "volumes: mounts and volumes are refused"),
        ("ports: ['8000:8000']", "ports: refused, because it would open ports on the host"),
        ("userns_mode: host", "userns_mode: this key is unknown or not supported"),
        ("env_file: secrets.env", "env_file: this key is unknown or not supported"),
        ("build: {context: ., args: {A: b}}", "build.args: this key is unknown or not supported"),
        ("restart: always", "restart: restart policies are not supported"),
        ("networks: [back]", "networks: networks other than the default"),
        ("hostname: other", "hostname: a second name"),
        ("environment: [SECRET]", "environment: SECRET would come from the host's environment"),
        ("environment: {SECRET: }", "environment: SECRET would come from the host's environment"),
        ("command: echo $SECRET", "command: SECRET would come from the host's environment"),
        ("command: echo ${SECRET:?set it}", "command: SECRET would come from the host's environment"),
        ("command: echo ${A:-${SECRET}}", "command: only $VAR"),
        ("command: echo 'open", "command: No closing quotation"),
        ("command: !reset []", "command: the YAML tag !reset is not supported"),
        ("build: ../../outside", "build: the task's folder has no file ../../outside/Dockerfile"),
        ("build: ./absent", "build: the task's folder has no file absent/Dockerfile"),
        ("depends_on: [absent]", "depends_on.absent: there is no such service"),
        ("depends_on: {main: {condition: service_healthy}}", "depends_on.main: waiting for main to be healthy"),
        ("depends_on: {other: {condition: service_completed_successfully}}", "depends_on.other.condition: "),
        ("healthcheck: {test: [probe]}", "healthcheck: test must be a command"),
        ("healthcheck: {test: probe, interval: 5}", "healthcheck.interval: give a time with its unit"),
        ("mem_limit: 1m", "mem_limit: Input should be greater"),
        ("image: again", "image: given twice"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name_and_line(
    write_compose, refusal, monkeypatch, tmp_path, service, line, cause
):
    monkeypatch.setenv("SECRET", "hunter2")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "Dockerfile").write_text("FROM debian")
    folder = write_compose(f"services:\n  other: {{image: a}}\n  {service}:\n    image: a\n    {line}\n")

    message = refusal(folder)

    assert message.startswith(f"{folder}/{FILE}:5: services.{service}.{cause}") and "hunter2" not in message


LAUGHS = "x-0: &a0 [a]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", ":1: a compose file is a mapping"),
        ("version: '3'", ":1: services: Field required"),
        ("services:\n\tdb: {}", ":2: broken YAML"),
        ("services: {}\n---\nservices: {}", ":2: broken YAML"),
        ("services: {}\nvolumes: {data: }", ":2: volumes: this key is unknown or not supported"),
        ("services:\n  db:", ":2: services.db: give it an image or a build"),
        ("services:\n  db: {image: a, healthcheck: {disable: true}}", ":2: services.db.healthcheck: turning off"),
        ("services:\n  d b: {image: a}", ":2: services.d b: a service's name is"),
        ("services:\n  a: {image: a, depends_on: [b]}\n  b: {image: a, depends_on: [a]}", "depends_on: a circle"),
        (
            "services:\n  a: {image: a, expose: [80]}\n  b: {image: a, expose: [80]}",
            ":3: services.b.expose: a has port",
        ),
        ("services:\n" + "".join(f"  s{n}: {{image: a}}\n" for n in range(33)), "over the limit of 32"),
        ("# " * 40_000, ": over the limit of 64 KiB"),
        ("services: " + "[" * 30_000, "nested deeper than 20 levels"),
        ("services: &itself {a: *itself}", "nested deeper than 20 levels"),
        ("services: &itself {<<: *itself}", "nested deeper than 20 levels"),
        (LAUGHS + "services: *a11", "over the limit of 10000 values"),
        (f"x-a: &a {'a' * 30_000}\nservices: [{'*a,' * 40}]", "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_or_boundless_file_is_refused(write_compose, refusal, text, cause):
    folder = write_compose(text)

    message = refusal(folder)

    assert message.startswith(f"{folder}/{FILE}") and cause in message


def test_a_default_that_a_dot_env_file_may_override_is_refused(write_compose, refusal):
    folder = write_compose("services:\n  db:\n    image: ${IMAGE:-a}", **{"environment/.env": "IMAGE=b"})

    assert ":3: services.db.image: IMAGE may come from .env" in refusal(folder)
