"""Reads a YAML file as plain data, within the limits on a config's size and nesting."""

from pathlib import Path
from typing import Any

import yaml

from ncsn_fast.limits import MOST_CONFIG_BYTES, MOST_CONFIG_DEPTH, MOST_CONFIG_VALUES


class _Loader(yaml.SafeLoader):
    """Reads Python-tagged nodes as plain data: nothing is imported or called."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self.depth, self.values = 0, 0
        self.sizes: dict[yaml.Node, int] = {}  # each node's count of values, aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, before = self.depth + 1, self.values
        if self.depth > MOST_CONFIG_DEPTH:
            raise ValueError(f"it is nested over {MOST_CONFIG_DEPTH} deep")
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        self.values += self.sizes.get(node, 1)  # a node that is already known is an alias
        self.sizes[node] = self.values - before
        if self.values > MOST_CONFIG_VALUES:
            raise ValueError(f"with its aliases it holds over {MOST_CONFIG_VALUES:,} values")
        return node

    def construct_plain(self, suffix: str, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode) and suffix == "tuple":
            return self.construct_sequence(node, deep=True)
        return f"<{node.tag}>"


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.construct_plain)


def read_head(path: Path) -> bytes:
    """Read the file up to one byte past a config's size limit, so that an excess shows."""
    with path.open("rb") as file:
        return file.read(MOST_CONFIG_BYTES + 1)


def read_yaml(path: Path) -> object:
    content = read_head(path)
    try:
        if len(content) > MOST_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MOST_CONFIG_BYTES // 1024} KiB")
        return yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path.name} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path.name}: {error}") from None
