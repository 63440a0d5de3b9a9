"""Keep a sweep's secrets out of the page, wherever a config value may end up."""

from __future__ import annotations

import re
from typing import Any

import pyarrow as pa

from tune_loggers.analysis.sweep import Sweep
from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.columns import column_of, is_config, values_of
from tune_loggers.core.secrets import MASK, masked_value

# A shorter secret may be an ordinary word, so it is only masked after its key.
_TELLING_LENGTH = 8


class Masking:
    """`masked_value` does for a config's own values. This finds them again in labels, names, paths and errors."""

    def __init__(self, sweep: Sweep) -> None:
        # A --where may name the value of a trial that it leaves out.
        configs = [config for trial in sweep.reader.unfiltered for config in (trial.first_config, trial.config)]
        configs += [score.config for score in sweep.scores]
        pairs = {(key, value) for config in configs for key, value in config.items() if type(value) in (str, int)}
        secrets = [(key, value, masked) for key, value in pairs if (masked := masked_value(key, value)) != value]
        self._masked = {
            text: str(masked) for _, value, masked in secrets for text in (str(value), spelt_out(str(value)))
        }
        longest_first = sorted(self._masked, key=len, reverse=True)
        telling = [t for t in longest_first if len(t) >= _TELLING_LENGTH and t not in sweep.reader.files.column_names]
        keys = _any_of(sorted({key.rpartition("/")[2] for key, _, _ in secrets}))
        # In the name of a trial's directory, Ray changes a value's punctuation and may cut it short.
        self._pattern = re.compile(
            rf"(?P<key>(?<![a-zA-Z])(?:{keys})[!=]?=)(?:{_any_of(longest_first)}|[^,/\s]+)|{_any_of(telling)}"
        )

    def text(self, text: str) -> str:
        return self._pattern.sub(self._replacement, text) if self._masked else text

    def _replacement(self, found: re.Match[str]) -> str:
        key = found["key"] or ""
        return key + self._masked.get(found[0].removeprefix(key), MASK)

    def table(self, table: pa.Table) -> pa.Table:
        """A leaderboard."""
        for at, name in enumerate(table.column_names):
            values = values_of(table.column(at))
            masked = [masked_value(name, value) for value in values] if is_config(name) or name == "error" else values
            masked = [self.text(value) if isinstance(value, str) else value for value in masked]
            if any(new is not old and new != old for new, old in zip(masked, values, strict=True)):
                table = table.set_column(at, name, column_of(masked))
        return table


def masked_tree(name: str, value: Any) -> Any:
    """A nested config, or a part of one."""
    if isinstance(value, dict):
        return {key: masked_tree(f"{name}/{key}", item) for key, item in value.items()}
    return [masked_tree(name, item) for item in value] if isinstance(value, list) else masked_value(name, value)


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
