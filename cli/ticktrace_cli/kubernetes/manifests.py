"""Reads a manifest, and writes it again with its comments, quotes and order."""

import io
import json
from dataclasses import dataclass
from typing import Any, BinaryIO

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ticktrace_schemas.errors import BadInput

LARGEST = 2 << 20  # An object in Kubernetes has 1.5 MB at the most.
_NOUNS: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}


@dataclass
class Manifest:
    documents: list[Any]
    is_json: bool

    @classmethod
    def read(cls, file: BinaryIO, name: str) -> "Manifest":
        if len(data := file.read(LARGEST + 1)) > LARGEST:
            raise BadInput(f"{name}: it has over {LARGEST:,} bytes")
        try:
            text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
            try:
                return cls([json.loads(text)], True)
            except json.JSONDecodeError:
                return cls([d for d in _yaml().load_all(text) if d is not None], False)
        except UnicodeError as error:
            raise BadInput(f"{name}: it is not text in UTF-8 or UTF-16: {error}") from None
        except MarkedYAMLError as error:
            line = f"line {mark.line + 1}: " if (mark := error.problem_mark) else ""
            raise BadInput(f"{name}: {line}not YAML or JSON: {error.problem}") from None
        except (YAMLError, ValueError, RecursionError) as error:
            raise BadInput(f"{name}: not YAML or JSON: {error}") from None

    def text(self) -> str:
        if self.is_json:
            return json.dumps(self.documents[0], indent=2) + "\n"
        _yaml().dump_all(self.documents, out := io.StringIO())
        return out.getvalue()


class _Resolver(VersionedResolver):
    """A date stays the text that it is. As a datetime it would lose its nanoseconds."""

    def add_version_implicit_resolver(
        self, version: Any, tag: Any, regexp: Any, first: Any
    ) -> None:
        if not tag.endswith(":timestamp"):
            super().add_version_implicit_resolver(version, tag, regexp, first)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Resolver = _Resolver
    yaml.preserve_quotes, yaml.width = True, LARGEST
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def quoted(text: str) -> Any:
    """Kubernetes reads YAML 1.1, where a bare `no` or `1:30` is not text."""
    return DoubleQuotedScalarString(text)


@dataclass(frozen=True)
class Node:
    """A mapping or a list that may be changed, and its place for errors."""

    value: Any
    place: str

    def get(self, key: Any, kind: type) -> Any:
        """Empty where it is missing."""
        found = self.value[key] if isinstance(self.value, list) else self.value.get(key)
        if not isinstance(found, kind | None):
            raise BadInput(f"{self._at(key)} is {found!r:.40}, expected {_NOUNS[kind]}")
        return kind() if found is None else found

    def peek(self, *keys: str) -> "Node":
        """The mapping below these keys, only to be read."""
        return Node(self.get(keys[0], dict), self._at(keys[0])).peek(*keys[1:]) if keys else self

    def open(self, key: Any, kind: type = dict) -> "Node":
        """A copy takes its place, because an alias elsewhere, such as a selector, may share it."""
        shared = self.get(key, kind)
        own = type(shared)(shared)
        if isinstance(own, CommentedBase):
            own.ca.items.update(shared.ca.items)
            own.ca.comment = shared.ca.comment
        self.value[key] = own
        return Node(own, self._at(key))

    def items(self, key: str) -> list["Node"]:
        """The mappings in this list, only to be read."""
        found = Node(self.get(key, list), self._at(key))
        return [Node(found.get(at, dict), found._at(at)) for at in range(len(found.value))]

    def put(self, key: str, item: dict[str, Any]) -> None:
        """Into this list, in the place of the item of the same name or at its end."""
        names = [node.value.get("name") for node in self.items(key)]
        at = names.index(item["name"]) if item["name"] in names else len(names)
        found = self.open(key, list).value
        if at == len(found):
            found.append(item)
        elif found[at] != item:
            found[at] = item

    def remove(self, key: str, names: list[str]) -> None:
        for at, item in reversed(list(enumerate(self.items(key)))):
            if item.value.get("name") in names:
                del self.open(key, list).value[at]

    def _at(self, key: Any) -> str:
        if isinstance(self.value, list):
            return f"{self.place}[{key}]"
        return f"{self.place}{'' if self.place.endswith(' ') else '.'}{key}"
