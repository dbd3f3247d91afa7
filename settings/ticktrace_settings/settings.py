"""What every command takes: from flags, then `TICKTRACE_*` variables, then defaults."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ticktrace._shared import ring_folder
from ticktrace_schemas.errors import BadInput
from ticktrace_transport.log import Log
from ticktrace_transport.security import MECHANISMS, PROTOCOLS, Security

if TYPE_CHECKING:
    from ticktrace_store.files import Files

DOCTOR_JOB = "ticktrace-doctor"
HOOK_PATH = str(Path(ring_folder.__file__).resolve().parents[1] / "_hook")
SPOOL_MEGABYTES, SESSION_SECONDS, HOST_SECONDS = 1000, 15, 1

# By field. Each has a flag and a variable of the same name, but for those in _FLAGS.
_GENERAL = {
    "brokers": "Kafka's `host:port`, or several with commas. Default: the embedded log.",
    "data_dir": f"Folder of the embedded log and the store. Default: {ring_folder.DEFAULT_DIR}.",
    "log_dir": "Another folder for the embedded log. Default: --dir, if that is on a local disk.",
    "store": "Another folder for the store, or an fsspec URL such as `s3://bucket/traces`.",
    "prefix": f"Prefix of topics and groups. Default: {ring_folder.DEFAULT_PREFIX}.",
    "ring_dir": "Folder of the rings. Default: in shared memory, one for each log.",
    "spool_dir": "Where the shipper keeps events while the log is away. Default: /var/tmp.",
    "spool_megabytes": f"The spool's cap; 0 is no spool. Default: {SPOOL_MEGABYTES}.",
    "host_seconds": f"Between samples of the host; 0 is none. Default: {HOST_SECONDS}.",
    "profiler_config_dir": "A folder whose profiler_config.json the shipper watches for captures.",
}
_KAFKA = {
    "session_seconds": f"A silent worker is replaced after this. Default: {SESSION_SECONDS}.",
    "security_protocol": f"{', '.join(PROTOCOLS)}. Default: what the other flags need, with TLS.",
    "tls_ca_file": "Authorities that sign the brokers' certificates. Default: the system's.",
    "tls_cert_file": "This client's certificate, for mutual TLS.",
    "tls_key_file": "Its key, unless that is in the same file.",
    "tls_key_password_file": "A file with the key's password.",
    "sasl_mechanism": f"{', '.join(MECHANISMS)}.",
    "sasl_username": "The SASL user.",
    "sasl_password_file": "A file with that user's password.",
}
_FLAGS = {field: field.replace("_", "-") for field in _GENERAL | _KAFKA}
_FLAGS |= {"data_dir": "dir", "prefix": "topic-prefix"}
_OF_WORKERS_ALONE = (
    *("ring_dir", "spool_dir", "spool_megabytes", "session_seconds"),
    *("host_seconds", "profiler_config_dir"),
)


def option(flag: str, help: str, **more: Any) -> Any:
    """A flag that can also be given as its `TICKTRACE_*` variable."""
    return typer.Option(f"--{flag}", envvar=variable(flag), help=help, **more)


def variable(flag: str) -> str:
    return "TICKTRACE_" + flag.upper().replace("-", "_")


@dataclass(frozen=True)
class Settings:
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
    security: Security

    @classmethod
    def resolve(cls, **given: str | None) -> "Settings":
        brokers, prefix = (
            given.get("brokers") or "",
            given.get("prefix") or ring_folder.DEFAULT_PREFIX,
        )
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,199}", prefix):
            raise BadInput(f"topic prefix is {prefix!r}, expected letters, digits, '.', '_' or '-'")
        if "@" in brokers or re.search(r"://[^/]*:.*@", given.get("store") or ""):
            raise BadInput("--brokers and --store take no password; see docs/security.md")
        for broker in brokers.split(",") if brokers else ():
            if not re.fullmatch(r"(\[[^]]+\]|[^\s:/]+)(:[0-9]{1,5})?", broker.strip()):
                raise BadInput(f"broker is {broker!r}, expected host:port")
        data_dir = _absolute(given.get("data_dir") or ring_folder.DEFAULT_DIR)
        log_dir = _path(given.get("log_dir"))
        store = given.get("store") or os.path.join(data_dir, "store")
        if re.match(r"\w\w+:/([^/]|/?$)", store):
            raise BadInput(
                f"store is {store!r}, expected a folder or a URL like s3://bucket/traces"
            )
        rings = given.get("ring_dir") or ring_folder.default_path(
            brokers, prefix, str(log_dir or data_dir)
        )
        rings = _absolute(rings)
        security = {
            field.name: _absolute(value) if field.name.endswith("_file") else value
            for field in fields(Security)
            if (value := given.get(field.name))
        }
        return cls(
            brokers,
            Path(data_dir),
            log_dir,
            store if "://" in store else _absolute(store),
            Path(rings),
            prefix,
            _path(given.get("spool_dir")),
            _number(given, "spool_megabytes", SPOOL_MEGABYTES, 0, 1e9),
            _number(given, "session_seconds", SESSION_SECONDS, 6, 25),
            _number(given, "host_seconds", HOST_SECONDS, 0, 86_400),
            _path(given.get("profiler_config_dir")),
            Security(**security),
        )

    @classmethod
    def of_variables(cls, variables: Mapping[str, str]) -> "Settings":
        return cls.resolve(**{f: variables.get(variable(flag)) for f, flag in _FLAGS.items()})

    @property
    def spool(self) -> Path:
        """Each ring folder has its own, so that no shipper takes events meant for another log."""
        own = Path(ring_folder.default_spool(str(self.ring_dir)))
        return (self.spool_dir or own.parent) / own.name

    @property
    def has_default_store(self) -> bool:
        return self.store == str(self.data_dir / "store")

    @functools.cached_property
    def log_home(self) -> Path:
        """The folder that has the embedded log, in `log/`. By default it is on this host's disk."""
        from ticktrace_transport.one_host import is_on_local_disk

        if self.log_dir:
            return self.log_dir
        homes = [self.data_dir, *map(Path, ring_folder.local_log_homes(str(self.data_dir)))]
        return next(filter(is_on_local_disk, homes), homes[-1])

    def environment(self) -> dict[str, str]:
        """For a child process."""
        ours = {variable(_FLAGS[field]): value for field, value in self._values().items()}
        inherited = {name: value for name, value in os.environ.items() if name not in ours}
        return inherited | {name: value for name, value in ours.items() if value}

    def flags(self) -> list[str]:
        """Those that another command needs to find the same log and store.

        A flag is left out where the environment and the flags before it give its value already.
        """
        given = {field: os.environ.get(variable(flag)) for field, flag in _FLAGS.items()}
        flags = []
        for field, value in self._values().items():
            if field not in _OF_WORKERS_ALONE and self.resolve(**given)._values()[field] != value:
                given[field] = value
                flags.append(f"--{_FLAGS[field]}={value}")
        return flags

    def _values(self) -> dict[str, str]:
        values = vars(self) | vars(self.security)
        return {field: "" if values[field] is None else str(values[field]) for field in _FLAGS}

    def open_log(self) -> Log:
        if self.brokers:
            from ticktrace_transport.kafka_log import KafkaLog

            return KafkaLog(self.brokers, self.prefix, self.security, self.session_seconds)
        from ticktrace_transport.embedded import EmbeddedLog

        if ring_folder.is_default(str(self.log_home)):
            ring_folder.prepare(str(self.log_home))  # This refuses one that another user has made.
        return EmbeddedLog(self.log_home, self.prefix)

    def open_store(self) -> "Files":
        from ticktrace_store.files import Files

        return Files(self.store, self.data_dir)


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise BadInput(f"{path}: the working folder has been removed") from None


def _path(text: str | None) -> Path | None:
    return Path(_absolute(text)) if text else None


def _number(
    given: dict[str, str | None], field: str, default: float, least: float, most: float
) -> float:
    text = given.get(field)
    with suppress(ValueError):
        if least <= (number := float(text or default)) <= most:
            return number
    raise BadInput(f"--{_FLAGS[field]} is {text!r}, expected a number from {least:g} to {most:g}")


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `settings` parameter by the shared flags."""

    @functools.wraps(command)
    def resolved(given: dict[str, str | None], /, **arguments: Any) -> None:
        command(Settings.resolve(**given), **arguments)

    return with_setting_flags(resolved)


def with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """For a command that resolves its settings itself. Its first parameter gets the flags."""
    signature = inspect.signature(command)
    own = list(signature.parameters.values())[1:]
    shared = [
        inspect.Parameter(
            field,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[str | None, option(_FLAGS[field], help, rich_help_panel=panel)],
        )
        for panel, group in (("Settings", _GENERAL), ("Kafka", _KAFKA))
        for field, help in group.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command({field: arguments.pop(field) for field in _FLAGS}, **arguments)

    wrapper.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return wrapper
