import logging
import re
import uuid
from contextlib import chdir, closing
from pathlib import Path

import kafka
import pytest
from kafka import admin

from devtools.broker import TOOLS, KafkaCluster, free_port
from tests.conftest import require
from tests.support.deployment import TICKTRACE, Deployment, eventually, scrape, total
from tests.support.identity import (
    AWS_KEY,
    AWS_SECRET,
    REGION,
    Msk,
    TokenEndpoint,
    aws_variables,
    jwt,
    serving,
)
from tests.support.jobs import Job
from tests.support.kubelet import Kubelet, injected, training_pod
from tests.support.services import certificate
from ticktrace_schemas.topics import Topic
from ticktrace_settings.settings import Settings
from ticktrace_transport.log import LogEntry, MissingTopic

pytestmark = pytest.mark.slow
SECRET = "pa55 w0rd,=x"
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}
LISTENERS |= {"OAUTH": "SASL_SSL", "IAM": "PLAINTEXT"}  # IAM is behind the stand-in for MSK.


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
    certificate(folder, "pod", "ca")
    (folder / "jaas").write_text(f'ScramLoginModule required username="root" password="{SECRET}";')
    (folder / "token").write_text(jwt(seconds=3600))
    (folder / "expired").write_text(jwt(seconds=-30))
    for name, secret in (("aws", AWS_SECRET), ("wrong-aws", "w0rd")):
        keys = f"aws_access_key_id={AWS_KEY}\naws_secret_access_key={secret}"
        (folder / name).write_text(f"[default]\n{keys}\n")
    return folder


@pytest.fixture(scope="module")
def msk_port():
    return free_port()


@pytest.fixture(scope="module")
def msk(cluster, msk_port, secrets):
    with serving(Msk(msk_port, cluster.address("IAM"), secrets / "both.pem")) as server:
        yield server


@pytest.fixture(scope="module")
def endpoint(secrets):
    with serving(TokenEndpoint("root", SECRET, pem_file=secrets / "both.pem")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(secrets, msk_port):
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
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.connections.max.reauth.ms": 2000,
        "listener.name.oauth.oauthbearer.sasl.jaas.config": (
            f"{module}.oauthbearer.OAuthBearerLoginModule required"
            ' unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    for prefix in ("listener.name.sasl", "listener.name.clear"):
        plain = f"{module}.plain.PlainLoginModule required {users};"
        properties[f"{prefix}.plain.sasl.jaas.config"] = plain
        for bits in (256, 512):
            scram = f"{module}.scram.ScramLoginModule required;"
            properties[f"{prefix}.scram-sha-{bits}.sasl.jaas.config"] = scram
    listening = {"listeners": LISTENERS, "proxies": {"IAM": msk_port}}
    with closing(KafkaCluster(secrets, properties=properties, **listening)) as cluster:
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
def via(cluster, msk, secrets, tmp_path):
    (tmp_path / "secrets").symlink_to(secrets)

    def variables(listener, **settings):
        """Files are named relative to the job's folder, which a spawned shipper is not in."""
        behind_msk = "{}:{}".format(*msk.server_address)
        brokers = behind_msk if listener == "IAM" else cluster.address(listener)
        known = aws_variables(secrets) | {"AWS_REGION": REGION, "TICKTRACE_BROKERS": brokers}
        return known | {
            f"TICKTRACE_{name.upper()}": f"secrets/{value}" if name.endswith("file") else value
            for name, value in settings.items()
        }

    return variables


CA = {"tls_ca_file": "ca.pem"}
CLIENT = {"tls_cert_file": "client.pem", "tls_key_file": "client.key"}
ROOT = {"sasl_username": "root", "sasl_password_file": "password"}
PLAIN = ROOT | {"sasl_mechanism": "PLAIN"}
OAUTH = {"sasl_mechanism": "OAUTHBEARER"}
IAM = {"sasl_mechanism": "AWS_MSK_IAM"}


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
        ("OAUTH", CA | OAUTH | {"sasl_token_file": "expired"}, "invalid_token.*the token's expiry"),
        ("IAM", CA | IAM, "Access denied; check the AWS credentials"),
    ],
)
def test_a_refused_connection_says_why_and_shows_no_secret(secured, via, listener, settings, cause):
    variables = via(listener, **settings)
    if "brokers" in settings:
        variables["TICKTRACE_BROKERS"] += via(listener)["TICKTRACE_BROKERS"].removeprefix(
            "127.0.0.1"
        )
    variables["AWS_SHARED_CREDENTIALS_FILE"] = "secrets/wrong-aws"
    done = secured.command("doctor", code=1, **variables)
    assert re.match(f"FAILED +log .*{cause}", done.stdout)
    assert not re.search("w0rd|eyJ", done.stdout + done.stderr)


@pytest.mark.parametrize(
    ("listener", "settings"), [("SASL", PLAIN), ("OAUTH", OAUTH | {"sasl_token_file": "token"})]
)
def test_a_program_that_logs_everything_logs_no_secret(secured, via, caplog, listener, settings):
    caplog.set_level(logging.DEBUG, "kafka")
    with chdir(secured.folder):
        given = Settings.of_variables(via(listener, **CA | settings))
    with closing(given.open_log()) as log, pytest.raises(MissingTopic):
        log.partitions(Topic.RAW)
    assert "Authenticated" in caplog.text
    assert not re.search("w0rd|eyJ", caplog.text)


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


def test_the_charts_automatic_capture_needs_only_its_documented_acls(secured, cluster, via, helm):
    grant(cluster, secured.settings.prefix)
    secured.environment |= via("SASL", **CA | PLAIN)
    secured.command("topics", "create", "--partitions", "2")
    chart = helm.render({"autoCapture": {"enabled": True}})
    pod = chart["Deployment", "ticktrace-prometheus-sink-0"]["spec"]["template"]["spec"]
    arguments = [each for each in pod["containers"][0]["args"] if "--metrics" not in each]
    sink = secured.worker(*arguments, "--sasl-username=auto-capture")
    for command in (("ship",), ("process", "convert"), ("process", "summarize")):
        secured.worker(*command)
    slows = """
        import time
        for number in ticktrace.steps(range(10_000)):
            time.sleep(0.005 if number < 60 else 0.2)
        """
    secured.start(secured.script(slows), TICKTRACE_SHIPPER="external")
    # It knows this from the trainer's answer to its request.
    eventually(lambda: "runs neither PyTorch nor MindSpore" in sink.log.read_text(), seconds=180)
    assert "ACL" not in sink.log.read_text()


def flags_for(values):
    """The flags of `inject` that say what these values of the chart's `kafka` say."""
    names = {"caSecret": "ca-secret", "clientSecret": "client-secret", "tokenUrl": "sasl-token-url"}
    names |= {"brokers": "brokers", "topicPrefix": "topic-prefix", "strimziUser": "strimzi-user"}
    flat = {key: value for key, value in values.items() if key not in ("tls", "sasl")}
    flat |= values["tls"] | values.get("sasl", {})
    return [f"--{names.get(key, f'sasl-{key}')}={value}" for key, value in flat.items()]


SCRAM = {"mechanism": "SCRAM-SHA-512", "username": "root", "secret": "user"}
BEARER = {"mechanism": "OAUTHBEARER"}


@pytest.mark.parametrize(
    ("listener", "values"),
    [
        ("MUTUAL", {"tls": {"caSecret": "ca", "clientSecret": "user"}}),
        ("SASL", {"sasl": SCRAM}),
        ("MUTUAL", {"strimziUser": "strimzi-tls"}),
        ("SASL", {"strimziUser": "strimzi-scram"}),
        ("OAUTH", {"sasl": BEARER | {"secret": "user"}}),
        ("OAUTH", {"sasl": BEARER | {"audience": "kafka"}}),
        ("OAUTH", {"sasl": SCRAM | BEARER | {"tokenUrl": "", "scope": "a", "extensions": "b=c"}}),
        ("IAM", {"sasl": {"mechanism": "AWS_MSK_IAM", "secret": "user"}}),
    ],
)
def test_the_chart_and_a_sidecar_take_their_credentials_from_secrets(
    secured, via, secrets, endpoint, helm, listener, values
):
    def secret(name, **files):
        data = {k.replace("_", "."): (secrets / file).read_text() for k, file in files.items()}
        return {"kind": "Secret", "metadata": {"name": name}, "stringData": data}

    address, prefix = via(listener)["TICKTRACE_BROKERS"], secured.settings.prefix
    kafka = {"brokers": address, "topicPrefix": prefix, "tls": {"caSecret": "ca"}} | values
    if "tokenUrl" in kafka.get("sasl", ()):
        kafka["sasl"] = kafka["sasl"] | {"tokenUrl": endpoint.url}
    of_user = {"password": "password", "token": "token", "credentials": "aws"}
    known = [
        secret("ca", ca_crt="ca.pem"),
        secret("user", tls_crt="pod.pem", tls_key="pod.key", **of_user),
        secret("strimzi-tls", user_crt="pod.pem", user_key="pod.key", ca_crt="stranger.pem"),
        secret("strimzi-scram", password="password", sasl_jaas_config="jaas"),
    ]
    chart = helm.render({"kafka": kafka})
    node = Kubelet(secured, [*chart.values(), *known])
    node.tokens["kafka"] = jwt()
    node.variables = aws_variables(secrets) | {"AWS_REGION": REGION}
    assert node.start(chart["Job", "ticktrace-topics"]).finish() == 0
    pod = training_pod("import ticktrace; ticktrace.mark('secured')")
    assert node.start(injected(secured, pod, *flags_for(kafka))).finish() == 0
    secured.command("serve", "--drain")
    assert secured.count("name = 'secured'") == 1


@pytest.mark.parametrize("source", ["file", "endpoint", "iam"])
def test_workers_outlast_their_tokens_and_sessions_without_a_failure(secured, via, secrets, source):
    """A token lasts 6 s, and a session 2 s."""
    secured.command("topics", "create", "--partitions", "1")
    token_file = secured.folder / "token"

    def rotate():
        (secured.folder / "next").write_text(jwt(seconds=6))
        (secured.folder / "next").replace(token_file)

    with serving(TokenEndpoint("root", SECRET, 6, secrets / "both.pem")) as endpoint:
        variables = {
            "file": via("OAUTH", **CA | OAUTH) | {"TICKTRACE_SASL_TOKEN_FILE": str(token_file)},
            "endpoint": via("OAUTH", **CA | OAUTH | ROOT, sasl_token_url=endpoint.url),
            "iam": via("IAM", **CA | IAM) | {"AWS_SHARED_CREDENTIALS_FILE": "secrets/aws"},
        }[source]
        plain = dict(secured.environment)
        secured.environment |= variables
        rotate()
        workers = [
            secured.start([*TICKTRACE, *words]) for words in (["ship"], ["process", "convert"])
        ]
        script = "import time\nfor _ in range(70): ticktrace.mark('m'); time.sleep(0.1)\n"
        trainer = secured.start(secured.script(script), TICKTRACE_SHIPPER="external")
        eventually(lambda: rotate() or trainer.poll() is not None)
        eventually(lambda: rotate() or not list(secured.rings.glob("*.ring")))
        for worker in workers:
            worker.terminate()
        assert [worker.wait() for worker in workers] == [0, 0]
    assert [line for w in workers for line in w.log.open() if "Kafka at" in line] == []
    assert (2 <= len(endpoint.forms) <= 20) == (source == "endpoint")
    secured.environment = plain
    secured.command("serve", "--drain")
    assert secured.count("name = 'm'") == 70
