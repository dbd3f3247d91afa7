"""What every command takes: from flags, then `TICKTRACE_*` variables, then defaults."""

import functools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ticktrace._shared import ring_folder
from ticktrace_schemas.errors import BadInput
from ticktrace_transport.log import Log
from ticktrace_transport.security import MECHANISMS, PROTOCOLS, KafkaSecurity

if TYPE_CHECKING:
    from ticktrace_store.files import StoreFiles

DOCTOR_JOB = "ticktrace-doctor"
HOOK_PATH = str(Path(ring_folder.__file__).resolve().parents[1] / "_hook")

_SPOOL_MEGABYTES = 1000
_SESSION_SECONDS = 15
_HOST_SECONDS = 1

# Each setting's help, by its field.
GENERAL_HELP = {
    "brokers": "Kafka's `host:port`, or several with commas. Default: the embedded log.",
    "data_dir": f"Folder of the embedded log and the store. Default: {ring_folder.DEFAULT_DIR}.",
    "log_dir": "Another folder for the embedded log. Default: --dir, if that is on a local disk.",
    "store": "Another folder for the store, or an fsspec URL such as `s3://bucket/traces`.",
    "prefix": f"Prefix of topics and groups. Default: {ring_folder.DEFAULT_PREFIX}.",
    "ring_dir": "Folder of the rings. Default: in shared memory, one for each log.",
    "spool_dir": "Where the shipper keeps events while the log is away. Default: /var/tmp.",
    "spool_megabytes": f"The spool's cap; 0 is no spool. Default: {_SPOOL_MEGABYTES}.",
    "host_seconds": f"Between samples of the host; 0 is none. Default: {_HOST_SECONDS}.",
    "profiler_config_dir": "A folder whose profiler_config.json the shipper watches for captures.",
}
KAFKA_HELP = {
    "session_seconds": f"A silent worker is replaced after this. Default: {_SESSION_SECONDS}.",
    "security_protocol": f"{', '.join(PROTOCOLS)}. Default: what the other flags need, with TLS.",
    "tls_ca_file": "Authorities that sign the brokers' certificates. Default: the system's.",
    "tls_cert_file": "This client's certificate, for mutual TLS.",
    "tls_key_file": "Its key, unless that is in the same file.",
    "tls_key_password_file": "A file with the key's password.",
    "sasl_mechanism": f"{', '.join(MECHANISMS)}.",
    "sasl_username": "The SASL user, or the OAuth client's id.",
    "sasl_password_file": "A file with that user's password, or that client's secret.",
    "sasl_token_file": "A file with an OAuth token, which something else renews.",
    "sasl_token_url": "Or the endpoint that gives that client its tokens.",
    "sasl_scope": "The scope to ask that endpoint for.",
    "sasl_extensions": "`NAME=VALUE` to send beside a token, or several with commas.",
    "strimzi_user_dir": "A folder with the keys of a Strimzi KafkaUser's Secret, for SCRAM or TLS.",
}
# Each setting's flag, by its field.
FLAGS = {field: field.replace("_", "-") for field in GENERAL_HELP | KAFKA_HELP}
FLAGS |= {"data_dir": "dir", "prefix": "topic-prefix"}

_NOT_FOR_READING = (
    "ring_dir",
    "spool_dir",
    "spool_megabytes",
    "session_seconds",
    "host_seconds",
    "profiler_config_dir",
)


def variable(flag: str) -> str:
    """The environment variable that stands for a flag."""
    return "TICKTRACE_" + flag.upper().replace("-", "_")


@dataclass(frozen=True)
class Settings:
    """Where a deployment's log, store and rings are, and how to reach them. Paths are absolute."""

    brokers: str
    data_dir: Path
    log_dir: Path | None
    store: str
    ring_dir: Path
    prefix: str
    spool_dir: Path | None
    spool_megabytes: float
    session_seconds: float
    host_seconds: float
    profiler_config_dir: Path | None
    security: KafkaSecurity

    @classmethod
    def resolve(cls, **texts: str | None) -> Self:
        """Checks the settings that are given, by field, and fills in the defaults."""
        brokers = _checked_brokers(texts.get("brokers") or "")
        prefix = _checked_prefix(texts.get("prefix") or ring_folder.DEFAULT_PREFIX)
        data_dir = Path(_absolute(texts.get("data_dir") or ring_folder.DEFAULT_DIR))
        log_dir = _optional_path(texts.get("log_dir"))
        ring_dir = texts.get("ring_dir")
        if not ring_dir:
            ring_dir = ring_folder.default_path(brokers, prefix, str(log_dir or data_dir))
        return cls(
            brokers=brokers,
            data_dir=data_dir,
            log_dir=log_dir,
            store=_checked_store(texts.get("store") or str(data_dir / "store")),
            ring_dir=Path(_absolute(ring_dir)),
            prefix=prefix,
            spool_dir=_optional_path(texts.get("spool_dir")),
            spool_megabytes=_number(texts, "spool_megabytes", _SPOOL_MEGABYTES, within=(0, 1e9)),
            session_seconds=_number(texts, "session_seconds", _SESSION_SECONDS, within=(6, 25)),
            host_seconds=_number(texts, "host_seconds", _HOST_SECONDS, within=(0, 86_400)),
            profiler_config_dir=_optional_path(texts.get("profiler_config_dir")),
            security=_security(texts),
        )

    @classmethod
    def of_variables(cls, variables: Mapping[str, str]) -> Self:
        """The settings that these `TICKTRACE_*` variables give."""
        return cls.resolve(**_texts_in(variables))

    @property
    def spool(self) -> Path:
        """The ring folder's own spool, so that no shipper takes events meant for another log."""
        default = Path(ring_folder.default_spool(str(self.ring_dir)))
        return (self.spool_dir or default.parent) / default.name

    @property
    def has_default_store(self) -> bool:
        """Whether the store is the one in the data folder."""
        return self.store == str(self.data_dir / "store")

    @functools.cached_property
    def log_home(self) -> Path:
        """The folder that has the embedded log, in `log/`. By default it is on this host's disk."""
        from ticktrace_transport.one_host import is_on_local_disk

        if self.log_dir:
            return self.log_dir
        homes = [self.data_dir, *map(Path, ring_folder.local_log_folders(str(self.data_dir)))]
        return next(filter(is_on_local_disk, homes), homes[-1])

    @property
    def has_log(self) -> bool:
        """Whether there is a log to read. Opening an embedded one would create it."""
        return bool(self.brokers) or (self.log_home / "log").is_dir()

    def require_log(self) -> None:
        """Raises BadInput unless there is a log to read."""
        if not self.has_log:
            raise BadInput(
                f"there is no log in {self.log_home}; run this on the job's host, with its --dir,"
                " or set --brokers"
            )

    def environment(self) -> dict[str, str]:
        """This process's environment with these settings in it, for a child process."""
        ours = {variable(FLAGS[field]): text for field, text in self._texts().items()}
        inherited = {name: text for name, text in os.environ.items() if name not in ours}
        return inherited | {name: text for name, text in ours.items() if text}

    def flags(self) -> list[str]:
        """The flags that another command needs to find the same log and store.

        A flag is left out where the environment and the flags before it give its value already.
        """
        implied = _texts_in(os.environ)
        flags = []
        for field, text in self._texts().items():
            if field not in _NOT_FOR_READING and self.resolve(**implied)._texts()[field] != text:
                implied[field] = text
                flags.append(f"--{FLAGS[field]}={text}")
        return flags

    def open_log(self) -> Log:
        """Kafka if there are brokers, and else the embedded log. The caller closes it."""
        if self.brokers:
            from ticktrace_transport.kafka_log import KafkaLog

            return KafkaLog(self.brokers, self.prefix, self.security, self.session_seconds)
        from ticktrace_transport.embedded import EmbeddedLog

        if ring_folder.is_default(str(self.log_home)):
            ring_folder.prepare(str(self.log_home))  # This refuses one that another user has made.
        return EmbeddedLog(self.log_home, self.prefix)

    def open_store(self) -> "StoreFiles":
        """The store's files."""
        from ticktrace_store.files import StoreFiles

        return StoreFiles(self.store, self.data_dir)

    def _texts(self) -> dict[str, str]:
        """Each setting as its flag would have it, by field."""
        values = vars(self) | vars(self.security)
        return {field: "" if values[field] is None else str(values[field]) for field in FLAGS}


def _texts_in(variables: Mapping[str, str]) -> dict[str, str | None]:
    return {field: variables.get(variable(flag)) for field, flag in FLAGS.items()}


def _checked_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,199}", prefix):
        raise BadInput(f"topic prefix is {prefix!r}, expected letters, digits, '.', '_' or '-'")
    return prefix


_NO_PASSWORDS = "--brokers and --store take no password; see docs/security.md"


def _checked_brokers(brokers: str) -> str:
    if "@" in brokers:
        raise BadInput(_NO_PASSWORDS)
    if brokers:
        for broker in brokers.split(","):
            if not re.fullmatch(r"(\[[^]]+\]|[^\s:/]+)(:[0-9]{1,5})?", broker.strip()):
                raise BadInput(f"broker is {broker!r}, expected host:port")
    return brokers


def _checked_store(store: str) -> str:
    if re.search(r"://[^/]*:.*@", store):
        raise BadInput(_NO_PASSWORDS)
    if re.match(r"\w\w+:/([^/]|/?$)", store):
        raise BadInput(f"store is {store!r}, expected a folder or a URL like s3://bucket/traces")
    return store if "://" in store else _absolute(store)


def _security(texts: Mapping[str, str | None]) -> KafkaSecurity:
    values = {}
    for field in fields(KafkaSecurity):
        text = texts.get(field.name)
        if text:
            is_path = field.name.endswith(("_file", "_dir"))
            values[field.name] = _absolute(text) if is_path else text
    return KafkaSecurity(**values)


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise BadInput(f"{path}: the working folder has been removed") from None


def _optional_path(text: str | None) -> Path | None:
    return Path(_absolute(text)) if text else None


def _number(
    texts: Mapping[str, str | None], field: str, default: float, within: tuple[float, float]
) -> float:
    text = texts.get(field)
    low, high = within
    with suppress(ValueError):
        number = float(text or default)
        if low <= number <= high:
            return number
    raise BadInput(f"--{FLAGS[field]} is {text!r}, expected a number from {low:g} to {high:g}")
