"""Read the config that Lightning saves as ``hparams.yaml``."""

from __future__ import annotations

from typing import Any

from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8
from tune_loggers.core.values import Simplifier


def read_hparams_yaml(data: bytes, warn: Warn) -> dict[str, Any]:
    """Lightning dumps any Python object. None is built here: each becomes the plain data that describes it."""
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def describe(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)
        return node.value or tag.rpartition(":")[2]  # A class or function has only its name.

    Loader.add_multi_constructor("", describe)
    try:
        config = yaml.load(as_utf8(data, warn), Loader) or {}
    except yaml.YAMLError as error:
        raise UnreadableError(
            f"it is not valid YAML ({' '.join(str(error).split())}), so its config is left out"
        ) from None
    if not isinstance(config, dict):
        raise UnreadableError("it is not a YAML mapping, so its config is left out")
    plain: dict[str, Any] = Simplifier().plain(config)
    return plain
