"""Apache Kafka on loopback, from its jars, with brokers that can be killed and frozen."""

import base64
import secrets
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.services import CACHE, free_port, installing, needed, unavailable
from tests.services.process import Server

VERSION = "4.4.0"
POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>megaflow</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.logging.log4j</groupId><artifactId>log4j-slf4j-impl</artifactId><version>2.25.3</version>
    </dependency>
  </dependencies>
</project>"""


class KafkaCluster:
    """`secure` adds a second address, `secure_url`, that takes only SCRAM over TLS.

    `config` overrides broker properties. `long_run` lets Java compile for speed, at the price of a slower start.
    """

    username = "megaflow"

    def __init__(self, folder, brokers=1, *, secure=False, config=None, long_run=False):
        needed("kafka")
        self._folder = Path(folder).absolute()
        self._secure = secure
        self._config = config or {}
        self._long_run = long_run
        self._ports = [{name: free_port() for name in ("PLAIN", "SECURE", "CONTROLLER")} for _ in range(brokers)]
        self._servers = {}
        self.brokers = brokers
        self.bootstrap = self._addresses("PLAIN")
        self.url = f"kafka://{self.bootstrap}"
        self.secure_url = f"kafka://{self._addresses('SECURE')}"
        self.ca_file = self._folder / "certificate.pem"
        self.password = secrets.token_hex(8)

    def __enter__(self):
        self._jars = _jars()
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._secure:
            self._make_certificate()
        cluster_id = base64.b64encode(uuid.uuid4().bytes, b"AB").decode().rstrip("=")
        for broker in range(self.brokers):
            self._format(broker, cluster_id)
        try:
            self.start(*range(self.brokers))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill(*self._servers)

    def start(self, *brokers):
        """Return when they accept clients, which needs a majority of the cluster to be up."""
        for broker in brokers:
            command = self._java("kafka.Kafka", self._properties_file(broker))
            self._servers[broker] = Server(command, self._folder / f"broker-{broker}.log")
        for broker in brokers:
            self._servers[broker].wait_for_port(self._ports[broker]["PLAIN"])

    def kill(self, *brokers):
        for broker in brokers:
            self._servers.pop(broker).kill()

    def freeze(self, broker):
        self._servers[broker].freeze()

    def thaw(self, broker):
        self._servers[broker].thaw()

    def _addresses(self, listener):
        return ",".join(f"127.0.0.1:{ports[listener]}" for ports in self._ports)

    def _java(self, *arguments):
        compiler = [] if self._long_run else ["-XX:TieredStopAtLevel=1"]
        options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Dlog4j2.level=WARN", *compiler]
        return ["java", *options, "-cp", f"{self._jars}/*", *arguments]

    def _properties_file(self, broker):
        return self._folder / f"broker-{broker}.properties"

    def _format(self, broker, cluster_id):
        file = self._properties_file(broker)
        file.write_text("".join(f"{name}={value}\n" for name, value in self._properties(broker).items()))
        user = ["--add-scram", f"SCRAM-SHA-512=[name={self.username},password={self.password}]"] if self._secure else []
        _run(self._java("kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", file, *user))

    def _properties(self, broker):
        def listeners(*names):
            return ",".join(f"{name}://127.0.0.1:{self._ports[broker][name]}" for name in names)

        public = ["PLAIN", "SECURE"] if self._secure else ["PLAIN"]
        voters = [f"{number}@127.0.0.1:{ports['CONTROLLER']}" for number, ports in enumerate(self._ports)]
        return {
            "node.id": broker,
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(voters),
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAIN",
            "listeners": listeners(*public, "CONTROLLER"),
            "advertised.listeners": listeners(*public),
            "listener.security.protocol.map": "PLAIN:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:PLAINTEXT",
            "log.dirs": self._folder / f"broker-{broker}",
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": self.brokers,
            "offsets.topic.replication.factor": min(3, self.brokers),
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            **(self._security_properties() if self._secure else {}),
            **self._config,
        }

    def _security_properties(self):
        return {
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.secure.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
            "listener.name.secure.ssl.keystore.type": "PEM",
            "listener.name.secure.ssl.keystore.location": self._folder / "keystore.pem",
        }

    def _make_certificate(self):
        if not shutil.which("openssl"):
            unavailable("Kafka over TLS needs openssl")
        key = self._folder / "key.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
        _run([*request.split(), "-keyout", key, "-out", self.ca_file])
        (self._folder / "keystore.pem").write_text(key.read_text() + self.ca_file.read_text())


def _run(command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        unavailable(f"Kafka could not be set up, because {command[0]} failed: {done.stdout[-1000:]}")


@installing("kafka")
def _jars():
    jars = CACHE / f"kafka-{VERSION}"
    if not shutil.which("java"):
        unavailable("Kafka needs Java 17 or newer")
    if jars.exists():
        return jars
    if not shutil.which("mvn"):
        unavailable("fetching Kafka needs Maven")

    with tempfile.TemporaryDirectory(dir=CACHE) as project:
        pom = Path(project, "pom.xml")
        pom.write_text(POM)
        _run(["mvn", "--quiet", "--batch-mode", "--file", pom, "dependency:copy-dependencies"])
        Path(project, "target", "dependency").rename(jars)
    return jars


@pytest.fixture(scope="session")
def kafka_cluster(tmp_path_factory):
    """One broker, shared by all tests. A test that breaks a broker starts a cluster of its own."""
    with KafkaCluster(tmp_path_factory.mktemp("kafka"), secure=True) as cluster:
        yield cluster


@pytest.fixture
def kafka_url(kafka_cluster):
    """An empty deployment on the shared broker."""
    return f"{kafka_cluster.url}/test-{secrets.token_hex(4)}"
