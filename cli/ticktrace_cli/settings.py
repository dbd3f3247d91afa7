"""What every command takes: from flags, then `TICKTRACE_*` variables, then defaults."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ticktrace import _folder
from ticktrace_schemas.errors import BadInput
from ticktrace_transport.log import Log

# field: (flag, help). Each flag has a variable of the same name.
SHARED = {
    "brokers": (
        "brokers",
        "Kafka's `host:port`, or several with commas. Default: the embedded log.",
    ),
    "data_dir": (
        "dir",
        f"Folder of the embedded log and the store. Default: {_folder.DEFAULT_DIR}.",
    ),
    "store": ("store", "Another folder for the store, or an fsspec URL."),
    "ring_dir": ("ring-dir", "Folder of the rings. Default: in shared memory, one for each log."),
    "prefix": ("topic-prefix", f"Prefix of topics and groups. Default: {_folder.DEFAULT_PREFIX}."),
}


def option(flag: str, help: str, **more: Any) -> Any:
    """A flag that can also be given as its `TICKTRACE_*` variable."""
    return typer.Option(f"--{flag}", envvar=variable(flag), help=help, **more)


def variable(flag: str) -> str:
    return "TICKTRACE_" + flag.upper().replace("-", "_")


@dataclass(frozen=True)
class Settings:
    brokers: str
    data_dir: Path
    store: str
    ring_dir: Path
    prefix: str

    @classmethod
    def resolve(cls, **given: str | None) -> "Settings":
        brokers, prefix = given.get("brokers") or "", given.get("prefix") or _folder.DEFAULT_PREFIX
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,199}", prefix):
            raise BadInput(f"topic prefix is {prefix!r}, expected letters, digits, '.', '_' or '-'")
        for broker in brokers.split(",") if brokers else ():
            if not re.fullmatch(r"(\[[^]]+\]|[^\s:/]+)(:[0-9]{1,5})?", broker.strip()):
                raise BadInput(f"broker is {broker!r}, expected host:port")
        data_dir = os.path.abspath(given.get("data_dir") or _folder.DEFAULT_DIR)
        store = given.get("store") or os.path.join(data_dir, "store")
        ring_dir = given.get("ring_dir") or _folder.default_path(brokers, prefix, data_dir)
        store = store if "://" in store else os.path.abspath(store)
        return cls(brokers, Path(data_dir), store, Path(os.path.abspath(ring_dir)), prefix)

    def environment(self) -> dict[str, str]:
        """For a child process."""
        ours = {variable(flag): str(getattr(self, field)) for field, (flag, _) in SHARED.items()}
        inherited = {name: value for name, value in os.environ.items() if name not in ours}
        return inherited | {name: value for name, value in ours.items() if value}

    def flags(self) -> list[str]:
        """Those that another command needs to find the same log and store.

        A flag is left out where the environment and the flags before it give its value already.
        """
        given = {field: os.environ.get(variable(flag)) for field, (flag, _) in SHARED.items()}
        flags = []
        for field, (flag, _) in SHARED.items():
            value = getattr(self, field)
            if field != "ring_dir" and getattr(self.resolve(**given), field) != value:
                given[field] = str(value)
                flags.append(f"--{flag}={value}")
        return flags

    def open_log(self) -> Log:
        if self.brokers:
            from ticktrace_transport.kafka_log import KafkaLog

            return KafkaLog(self.brokers, self.prefix)
        from ticktrace_transport.embedded import EmbeddedLog

        return EmbeddedLog(self.data_dir, self.prefix)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `settings` parameter by the shared flags."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.name != "settings"]
    shared = [
        inspect.Parameter(
            field,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[str | None, option(flag, help, rich_help_panel="Settings")],
        )
        for field, (flag, help) in SHARED.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        settings = Settings.resolve(**{field: arguments.pop(field) for field in SHARED})
        command(settings, **arguments)

    wrapper.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return wrapper
