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

from ticktrace_schemas import encoding
from ticktrace_schemas.errors import BadInput

_MAX_BYTES = 2 << 20  # An object in Kubernetes has 1.5 MB at the most.
_NOUNS: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}


@dataclass
class Manifest:
    """The documents of a file of YAML or JSON."""

    documents: list[Any]
    is_json: bool

    @classmethod
    def read(cls, file: BinaryIO, name: str) -> "Manifest":
        """Raises BadInput, with this name and the place, for a file that cannot be read."""
        data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise BadInput(f"{name}: it has over {_MAX_BYTES:,} bytes")
        try:
            text = encoding.decode(data)
            try:
                return cls([json.loads(text)], is_json=True)
            except json.JSONDecodeError:
                documents = [each for each in _yaml().load_all(text) if each is not None]
                return cls(documents, is_json=False)
        except UnicodeError as error:
            raise BadInput(f"{name}: it is not text in UTF-8 or UTF-16: {error}") from None
        except MarkedYAMLError as error:
            line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise BadInput(f"{name}: {line}not YAML or JSON: {error.problem}") from None
        except (YAMLError, ValueError, RecursionError) as error:
            raise BadInput(f"{name}: not YAML or JSON: {error}") from None

    def text(self) -> str:
        """The documents in the format that they were read in."""
        if self.is_json:
            return json.dumps(self.documents[0], indent=2) + "\n"
        out = io.StringIO()
        _yaml().dump_all(self.documents, out)
        return out.getvalue()


class _Resolver(VersionedResolver):
    """Leaves a date as the text that it is. As a datetime it would lose its nanoseconds."""

    def add_version_implicit_resolver(
        self, version: Any, tag: Any, regexp: Any, first: Any
    ) -> None:
        if not tag.endswith(":timestamp"):
            super().add_version_implicit_resolver(version, tag, regexp, first)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Resolver = _Resolver
    yaml.preserve_quotes = True
    yaml.width = _MAX_BYTES
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def quoted(text: str) -> Any:
    """Text that is written in quotes. To Kubernetes, a bare `no` or `1:30` is not text."""
    return DoubleQuotedScalarString(text)


def plain(value: Any) -> Any:
    """A copy of nested mappings without their comments and anchors, which YAML would repeat."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return quoted(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Node:
    """A mapping or a list that may be changed, and its place for errors."""

    value: Any
    place: str

    def get(self, key: Any, kind: type) -> Any:
        """The value under a key, which has to be of this type; an empty one if it is missing."""
        value = self.value[key] if isinstance(self.value, list) else self.value.get(key)
        if not isinstance(value, kind | None):
            raise BadInput(f"{self._place_of(key)} is {value!r:.40}, expected {_NOUNS[kind]}")
        return kind() if value is None else value

    def peek(self, *keys: str) -> "Node":
        """The mapping below these keys, only to be read."""
        node = self
        for key in keys:
            node = Node(node.get(key, dict), node._place_of(key))
        return node

    def open(self, key: Any, kind: type = dict) -> "Node":
        """The node under a key, to be changed. It is a copy, as a YAML alias may share it."""
        shared = self.get(key, kind)
        copy = type(shared)(shared)
        if isinstance(copy, CommentedBase):
            copy.ca.items.update(shared.ca.items)
            copy.ca.comment = shared.ca.comment
        self.value[key] = copy
        return Node(copy, self._place_of(key))

    def items(self, key: str) -> list["Node"]:
        """The mappings in this list, only to be read."""
        node = Node(self.get(key, list), self._place_of(key))
        return [
            Node(node.get(index, dict), node._place_of(index)) for index in range(len(node.value))
        ]

    def put(self, key: str, item: dict[str, Any]) -> None:
        """Puts an item into this list: in the place of the one of its name, or at the end."""
        names = [node.value.get("name") for node in self.items(key)]
        items = self.open(key, list).value
        if item["name"] not in names:
            items.append(item)
            return
        index = names.index(item["name"])
        if items[index] != item:  # An equal one keeps its comments and quotes.
            items[index] = item

    def remove(self, key: str, names: list[str]) -> None:
        """Removes the items with these names from this list."""
        for index, item in reversed(list(enumerate(self.items(key)))):
            if item.value.get("name") in names:
                del self.open(key, list).value[index]

    def _place_of(self, key: Any) -> str:
        if isinstance(self.value, list):
            return f"{self.place}[{key}]"
        return f"{self.place}{'' if self.place.endswith(' ') else '.'}{key}"
