import re
import uuid
from contextlib import closing
from pathlib import Path

import kafka
import pytest
from kafka import admin

from devtools.broker import TOOLS, KafkaCluster
from tests.conftest import require
from tests.support.deployment import Deployment, eventually, scrape, total
from tests.support.jobs import Job
from tests.support.kubelet import Kubelet, injected, training_pod
from tests.support.services import certificate
from ticktrace_schemas.topics import Topic
from ticktrace_transport.log import LogEntry

pytestmark = pytest.mark.slow
SECRET = "pa55 w0rd,=x"
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}


def documented_acls():
    """By role: (operation, resource type, name) for each name in the page's table."""
    text = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
    table = re.search(r"^\| Role \|.*?\n\n", text, re.DOTALL | re.MULTILINE)[0]
    header, _, *rows = (
        [c.strip() for c in line.split("|")[1:-1]] for line in table.split("\n")[:-2]
    )
    return {
        row[0].split("`")[1].split()[-1]: [
            (*heading.split(), name)
            for heading, cell in zip(header[1:], row[1:], strict=True)
            for name in filter(None, cell.split(", "))
        ]
        for row in rows
    }


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    for authority in ("ca", "stranger"):
        certificate(folder, authority)
    certificate(folder, "broker", "ca")
    certificate(folder, "client", "ca", password=SECRET)
    (folder / "both.pem").write_text(
        "".join((folder / f"broker.{e}").read_text() for e in ("key", "pem"))
    )
    (folder / "password").write_text(SECRET + "\n")
    (folder / "wrong").write_text(f"not {SECRET}\n")
    return folder


@pytest.fixture(scope="module")
def cluster(secrets):
    require((TOOLS / "kafka").exists(), "Kafka (devtools/install kafka)")
    users = " ".join(f'user_{name}="{SECRET}"' for name in ["root", *documented_acls()])
    module = "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": secrets / "both.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": secrets / "ca.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:root;User:CN=client;User:CN=pod",
    }
    for prefix in ("listener.name.sasl", "listener.name.clear"):
        plain = f"{module}.plain.PlainLoginModule required {users};"
        properties[f"{prefix}.plain.sasl.jaas.config"] = plain
        for bits in (256, 512):
            scram = f"{module}.scram.ScramLoginModule required;"
            properties[f"{prefix}.scram-sha-{bits}.sasl.jaas.config"] = scram
    with closing(KafkaCluster(secrets, listeners=LISTENERS, properties=properties)) as cluster:
        cluster.start()
        with kafka.KafkaAdminClient(bootstrap_servers=cluster.address()) as client:
            for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
                user = admin.UserScramCredentialUpsertion("root", mechanism, SECRET)
                client.alter_user_scram_credentials([user])
        yield cluster


@pytest.fixture
def secured(tmp_path, cluster):
    with closing(Deployment(tmp_path, cluster.address(), f"t{uuid.uuid4().hex[:8]}")) as deployment:
        yield deployment


@pytest.fixture
def via(cluster, secrets, tmp_path):
    (tmp_path / "secrets").symlink_to(secrets)

    def variables(listener, **settings):
        """Files are named relative to the job's folder, which a spawned shipper is not in."""
        return {"TICKTRACE_BROKERS": cluster.address(listener)} | {
            f"TICKTRACE_{name.upper()}": f"secrets/{value}" if name.endswith("file") else value
            for name, value in settings.items()
        }

    return variables


CA = {"tls_ca_file": "ca.pem"}
CLIENT = {"tls_cert_file": "client.pem", "tls_key_file": "client.key"}
ROOT = {"sasl_username": "root", "sasl_password_file": "password"}
PLAIN = ROOT | {"sasl_mechanism": "PLAIN"}


@pytest.mark.parametrize(
    ("listener", "settings"),
    [
        ("TLS", CA),
        ("MUTUAL", CA | CLIENT | {"tls_key_password_file": "password"}),
        ("SASL", CA | PLAIN),
        ("SASL", CA | ROOT | {"sasl_mechanism": "SCRAM-SHA-256"}),
        ("SASL", CA | ROOT | {"sasl_mechanism": "scram-sha-512"}),
        ("CLEAR", PLAIN | {"security_protocol": "SASL_PLAINTEXT"}),
    ],
)
def test_events_go_the_whole_way_over_each_kind_of_connection(secured, via, listener, settings):
    secured.environment |= via(listener, **settings)
    secured.command("topics", "create", "--partitions", "1")
    source = "ticktrace.mark('m', text='x' * 30_000); print(ticktrace.flush(60))"
    assert secured.run(secured.script(source)).stdout == "True\n"
    secured.command("serve", "--drain")
    assert secured.count() == 1


@pytest.mark.parametrize(
    ("listener", "settings", "cause"),
    [
        ("TLS", {"tls_ca_file": "stranger.pem"}, "its certificate is refused"),
        ("TLS", CA | {"brokers": "localhost"}, "its certificate is refused .Hostname mismatch"),
        ("TLS", {}, "another --security-protocol"),
        ("MUTUAL", CA, "a --tls-cert-file"),
        ("PLAINTEXT", CA, "does this port speak TLS"),
        ("SASL", CA | PLAIN | {"sasl_password_file": "wrong"}, "check --sasl-username"),
        (
            "SASL",
            CA | ROOT | {"sasl_mechanism": "SCRAM-SHA-512", "sasl_password_file": "wrong"},
            "check --sasl-username",
        ),
    ],
)
def test_a_refused_connection_says_why_and_shows_no_secret(secured, via, listener, settings, cause):
    variables = via(listener, **settings)
    if "brokers" in settings:
        variables["TICKTRACE_BROKERS"] += via(listener)["TICKTRACE_BROKERS"].removeprefix(
            "127.0.0.1"
        )
    done = secured.command("doctor", code=1, **variables)
    assert re.match(f"FAILED +log .*{cause}", done.stdout)
    assert "w0rd" not in done.stdout + done.stderr


def test_a_shipper_takes_up_a_mended_password_without_a_restart(secured, via):
    secured.command("topics", "create", "--partitions", "1")
    (password := secured.folder / "rotated").write_text("old w0rd")
    secured.environment |= via("SASL", **CA | PLAIN)
    secured.environment["TICKTRACE_SASL_PASSWORD_FILE"] = str(password)
    shipper = secured.worker("ship")
    trainer = secured.start(secured.script("ticktrace.mark('m'); print(ticktrace.flush(100))"))
    eventually(lambda: "check --sasl-username" in shipper.log.read_text())
    password.write_text(SECRET)
    assert trainer.stdout.readline() == "True\n"
    assert "w0rd" not in shipper.log.read_text() + str(scrape(shipper.url))


def grant(cluster, prefix):
    acls = [
        admin.ACL(
            f"User:{role}",
            "*",
            admin.ACLOperation[re.sub("(?<=.)(?=[A-Z])", "_", operation).upper()],
            admin.ACLPermissionType.ALLOW,
            admin.ResourcePattern(
                admin.ResourceType[kind.upper()],
                f"{prefix}.{name.rstrip('*')}",
                admin.ACLResourcePatternType["PREFIXED" if "*" in name else "LITERAL"],
            ),
        )
        for role, grants in documented_acls().items()
        for operation, kind, name in grants
    ]
    with kafka.KafkaAdminClient(bootstrap_servers=cluster.address()) as client:
        assert not client.create_acls(acls)["failed"]


def test_the_documented_acls_suffice_for_every_role(secured, cluster, via):
    grant(cluster, secured.settings.prefix)
    secured.environment |= via("SASL", **CA | PLAIN)

    def user(role):
        return ["--sasl-username", role]

    secured.command("topics", "create", "--partitions", "2", *user("create"))
    pair = "process", "pair", "--grace-seconds", "0.2", "--window-seconds", "1"
    commands = ("ship",), ("process", "convert"), pair, ("sink", "traces"), ("sink", "prometheus")
    commands += (("process", "summarize"),)
    workers = [secured.worker(*command, *user(command[:2][-1])) for command in commands]
    with closing(secured.settings.open_log()) as log:
        log.append(
            [LogEntry(topic, 0, b"foreign") for topic in (Topic.RAW, Topic.HALVES, Topic.TIMELINE)]
        )
    script = secured.script("ticktrace.flow_start(1); ticktrace.flow_end(1); ticktrace.flow_end(2)")
    assert "ticktrace: " not in secured.command("run", *user("ship"), "--", *script).stderr
    secured.command("doctor", *user("doctor"), "--metrics-url", f"{workers[4].url}/metrics")
    eventually(lambda: total(scrape(workers[2].url), "ticktrace_pair_unpaired_halves_total"))
    assert secured.command("export", *user("export"), "--job=train", "-o", "t.json").stderr == ""
    assert secured.command("top", *user("top")).stderr == ""
    assert secured.count("job = 'train'") == 4
    job = Job(secured, ranks=1, TICKTRACE_JOB="long")
    secured.command("capture", *user("capture"), "--job=long", "--steps=1", "--mstx", "-o=c.json")
    job.stop()
    replayed = secured.command("dead-letters", "replay", *user("dead-letters")).stdout
    assert replayed == "replayed: 0, still unreadable: 3\n"
    assert [w.log.read_text() for w in workers if "ACL" in w.log.read_text()] == []

    denied = secured.command("dead-letters", "list", *user("ship"), code=1).stderr
    assert "this user has no ACL" in denied


@pytest.mark.parametrize("listener", ["MUTUAL", "SASL"])
def test_the_chart_and_a_sidecar_take_their_credentials_from_secrets(
    secured, cluster, secrets, helm, listener
):
    def secret(name, **files):
        data = {k.replace("_", "."): (secrets / file).read_text() for k, file in files.items()}
        return {"kind": "Secret", "metadata": {"name": name}, "stringData": data}

    address, prefix = cluster.address(listener), secured.settings.prefix
    kafka = {"brokers": address, "topicPrefix": prefix, "tls": {"caSecret": "ca"}}
    flags = [f"--brokers={address}", f"--topic-prefix={prefix}", "--ca-secret=ca"]
    if listener == "SASL":
        kafka["sasl"] = {"mechanism": "SCRAM-SHA-512", "username": "root", "secret": "user"}
        flags += ["--sasl-mechanism=SCRAM-SHA-512", "--sasl-username=root", "--sasl-secret=user"]
    else:
        kafka["tls"]["clientSecret"] = "user"
        flags.append("--client-secret=user")
    certificate(secrets, "pod", "ca")
    known = [secret("ca", ca_crt="ca.pem")]
    known.append(secret("user", password="password", tls_crt="pod.pem", tls_key="pod.key"))
    chart = helm.render({"kafka": kafka})
    node = Kubelet(secured, [*chart.values(), *known])
    assert node.start(chart["Job", "ticktrace-topics"]).finish() == 0
    pod = injected(secured, training_pod("import ticktrace; ticktrace.mark('secured')"), *flags)
    assert node.start(pod).finish() == 0
    secured.command("serve", "--drain")
    assert secured.count("name = 'secured'") == 1
