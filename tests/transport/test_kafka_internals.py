"""Each private part of kafka-python that `kafka_log/internals.py` uses is still where it was.

Nothing of that file is imported here: a moved part would then fail the import, and not one test
that names it.
"""

import ast
import inspect
import logging
import pkgutil
import socket
import uuid
from contextlib import closing
from functools import reduce
from pathlib import Path

import kafka
import pytest
from kafka.errors import KafkaError

import ticktrace_transport

PACKAGE = Path(ticktrace_transport.__file__).parent
INTERNALS = PACKAGE / "kafka_log" / "internals.py"
PUBLIC_MODULES = {"kafka", "kafka.admin", "kafka.errors"}
PUBLIC_MODULES |= {"kafka.net.sasl", "kafka.net.sasl.msk", "kafka.net.sasl.oauth"}  # to extend SASL
BATCH = "kafka.record.default_records.DefaultRecordBatch"

# A part is an attribute's path, from a real object or a module. A callable has the parameters that
# it is called with.
PARTS = [
    "producer._sender._client._manager._net.stop(timeout_ms)",
    "consumer._manager._net.stop(timeout_ms)",
    "admin._manager._net.stop(timeout_ms)",
    "producer._sender.force_close()",
    "consumer._coordinator.poll(timeout_ms)",
    "consumer._fetcher.fetched_records(max_records)",
    "consumer._fetcher.send_fetches()",
    "kafka.record.memory_records.DefaultRecordBatch(buffer)",
    f"{BATCH}(buffer)",
    "kafka.record.default_records.DefaultRecord"
    "(size_in_bytes, offset, timestamp, timestamp_type, key, value, headers)",
    "batch._buffer",
    "batch._pos",
    "batch._decompressed",
    "batch.__next__()",
    "batch.validate_crc()",
    "batch.HEADER_STRUCT.size",
    "batch.compression_type",
    "batch.last_offset",
    "batch.magic",
    "batch.max_timestamp",
    "batch.records_count",
    "batch.timestamp_type",
]


@pytest.fixture(scope="module")
def producer(brokers):
    with closing(kafka.KafkaProducer(bootstrap_servers=brokers)) as producer:
        yield producer


@pytest.fixture(scope="module")
def consumer(brokers):
    with closing(kafka.KafkaConsumer(bootstrap_servers=brokers, group_id="internals")) as consumer:
        yield consumer


@pytest.fixture(scope="module")
def admin(brokers):
    with closing(kafka.KafkaAdminClient(bootstrap_servers=brokers)) as admin:
        yield admin


@pytest.fixture
def batch():
    return pkgutil.resolve_name(BATCH)(bytes(100))


@pytest.fixture
def topic(admin):
    name = f"t{uuid.uuid4().hex[:8]}"
    admin.create_topics({name: {"num_partitions": 1, "replication_factor": 1}})
    admin.wait_for_topics([name])
    return name


@pytest.mark.parametrize("part", PARTS)
def test_the_private_part_has_not_moved(request, part):
    path, is_called, parameters = part.removesuffix(")").partition("(")
    root, *attributes = path.split(".")
    try:
        if root == "kafka":
            target = pkgutil.resolve_name(path)
        else:
            target = reduce(getattr, attributes, request.getfixturevalue(root))
        if is_called:
            names = parameters.split(", ") if parameters else []
            signature = inspect.signature(target)
            signature.bind(**dict.fromkeys(names))
            assert list(signature.parameters)[: len(names)] == names
    except (AssertionError, AttributeError, ImportError, TypeError) as error:
        pytest.fail(f"kafka-python {kafka.__version__} has moved {part}: {error}", pytrace=False)


def test_consumers_parse_with_the_class_in_memory_records(brokers, producer, topic, monkeypatch):
    class Noticed(pkgutil.resolve_name(BATCH)):
        def __iter__(self):
            parsed.append(self.records_count)
            return super().__iter__()

    parsed = []
    monkeypatch.setattr("kafka.record.memory_records.DefaultRecordBatch", Noticed)
    producer.send(topic, b"value").get(timeout=30)
    settings = {"auto_offset_reset": "earliest", "consumer_timeout_ms": 30_000}
    with closing(kafka.KafkaConsumer(topic, bootstrap_servers=brokers, **settings)) as reader:
        assert next(reader).value == b"value"
    assert parsed == [1]


def test_fetched_records_gives_the_records_first_in_a_pair(consumer):
    records, _ = consumer._fetcher.fetched_records(1)
    assert records == {}


def test_the_logger_kafka_net_manager_has_a_failed_connections_error_as_an_argument(monkeypatch):
    records = []
    logger = logging.getLogger("kafka.net.manager")
    monkeypatch.setattr(logger, "filters", [records.append])
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            with pytest.raises(KafkaError):
                kafka.KafkaAdminClient(bootstrap_servers=address, bootstrap_timeout_ms=1000)
        finally:
            logger.setLevel(level)
    bootstrap_records = [record for record in records if "Bootstrap connection" in record.msg]
    assert any(isinstance(arg, Exception) for record in bootstrap_records for arg in record.args)


def test_an_admin_error_prints_the_brokers_sentence_as_error_message(admin, topic):
    with pytest.raises(KafkaError, match=r"error_message=['\"]Topic .* already exists"):
        admin.create_topics({topic: {"num_partitions": 1, "replication_factor": 1}})


def private_attributes(path, *, of_self):
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr != "_replace"  # a named tuple's, which is public
        and (of_self or ast.unparse(node.value) != "self")
    }


def kafka_imports(path):
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {module for module in modules if module.split(".")[0] == "kafka"}


def test_every_private_attribute_in_internals_is_listed_here():
    listed = {name for part in PARTS for name in part.partition("(")[0].split(".")}
    assert private_attributes(INTERNALS, of_self=True) <= listed


def test_no_other_file_reaches_into_the_client():
    for path in set(PACKAGE.rglob("*.py")) - {INTERNALS}:
        assert private_attributes(path, of_self=False) == set(), path
        assert kafka_imports(path) <= PUBLIC_MODULES, path
