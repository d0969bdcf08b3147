"""Reads a small file of settings as data, whatever code its YAML tags name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._kinds import check_is_no_stand_in

MAX_BYTES = 4 << 20
_MAX_KEYS = 1 << 16


class _Loader(yaml.SafeLoader):
    """Reads a tagged node, such as a `!!python/tuple`, as if it had no tag."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Mappings that merge each other can double in size with each line.
        super().flatten_mapping(node)
        if len(node.value) > _MAX_KEYS:
            raise ValueError(f"a mapping has over {_MAX_KEYS} keys")


class _StrictLoader(_Loader):
    """Refuses a key that is given twice, of which PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"line {line}: {key.value!r} is given twice")
                seen.add(key.value)
        return node


def _untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node)
    if isinstance(node, yaml.SequenceNode):
        items = tuple(loader.construct_sequence(node))
        # As a tuple, a slice's three numbers would pass for three indices.
        is_slice = tag.endswith("builtins.slice") and len(items) == 3
        return slice(*items) if is_slice else items
    return node.value or tag


_Loader.add_multi_constructor("", _untagged)


def yaml_documents(data: bytes) -> list[Any]:
    return list(yaml.load_all(data, _Loader))


def yaml_document(data: bytes | str) -> Any:
    """The only document of a file in which no mapping repeats a key."""
    return yaml.load(data, _StrictLoader)


def read_data_file(path: Path, parse: Callable[[bytes], Any]) -> Any:
    """A refusal holds only the cause, since the caller knows the remedy."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES >> 20} MiB")
        check_is_no_stand_in(data[:256])
        return parse(data)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = f"{line}{error.problem}"
    except (
        OSError,
        ValueError,
        # PyYAML raises these two for a value that does not fit its tag.
        LookupError,
        AttributeError,
        RecursionError,
        yaml.YAMLError,
        ConversionError,
    ) as error:
        cause = brief(error)
    raise ConversionError(cause)
