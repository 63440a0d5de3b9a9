"""Mask what looks like a secret. This goes by names and well-known forms, so it cannot find every one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"

# The end of a name. `max_tokens`, `eos_token` and `sort_key` are none.
_NAME = (
    r"(?:passw(?:or)?d|passphrase|secret|secret[_-]key[_-]base|credentials?|authorization|webhook(?:[_-]?url)?"
    r"|(?<![be]os[_-])(?<!pad[_-]|unk[_-]|sep[_-]|cls[_-])(?<!mask[_-]|stop[_-])token|(?<![a-z])(?:auth|pwd|pass|dsn)"
    r"|(?:api|access|account|secret|private|auth|license|encryption|signing|master|ssh|wandb|comet|neptune|openai"
    r"|anthropic|hf|aws|gcp|azure)[_-]?key(?:[_-]?id)?)"
)
_SECRET_NAME = re.compile(rf"(?:{_NAME}|(?<![\w-])-*key)$", re.IGNORECASE)
_AFTER_A_NAME = re.compile(
    rf"""((?:{_NAME}|(?<![\w-])-*key|[?&]sig|signature)["']?\s*[=:]\s*)"""
    r"""("[^"]*"|'[^']*'|(?:Bearer |Basic )?[^\s&,}]+)""",
    re.IGNORECASE,
)
_IN_A_URL = re.compile(r"(?<=://)(?:[^\s/@:]*:(?!\d+/)\S*|[^\s/@:]{20,})(?=@)")
_RANDOM = re.compile(r"(?=.*\d.*\d)[A-Za-z\d+=-]{16,}")
_KNOWN_FORMS = re.compile(
    r"(?<![\w-])(?:(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v\d_)[\w-]{16,}|A[KS]IA[0-9A-Z]{16}"
    r"|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)|(?<=Bearer )\S+"
)


def _is_secret(name: str, value: str) -> bool:
    """Any other key is one if its value looks random."""
    return bool(_SECRET_NAME.search(name) or (name.lower().endswith("key") and _RANDOM.fullmatch(value)))


def masked_text(text: str) -> str:
    """
    >>> masked_text("db=postgres://me:pw@host/x api_key=abc max_tokens=5")
    'db=postgres://***@host/x api_key=*** max_tokens=5'
    """
    return _KNOWN_FORMS.sub(MASK, _AFTER_A_NAME.sub(rf"\1{MASK}", _IN_A_URL.sub(MASK, text)))


def masked_value(name: str, value: Any) -> Any:
    """A config's value under this flat name. A number is a secret only as a password: a token may be an index."""
    is_text = isinstance(value, str) and value != ""
    if (is_text or (type(value) is int and "passw" in name.lower())) and _is_secret(name, str(value)):
        return MASK
    return masked_text(value) if is_text else value


def masked_command(command: Sequence[str]) -> list[str]:
    """
    >>> masked_command(["train.py", "--hf-token", "abc", "--password=a b", "--lr", "1"])
    ['train.py', '--hf-token', '***', '--password=***', '--lr', '1']
    >>> masked_command(["redis://:pw@h:6379", "db://u:p@ss@h", "--my-key=a1b2c3d4e5f6a7b8", "--eos-token", "</s>"])
    ['redis://***@h:6379', 'db://***@h', '--my-key=***', '--eos-token', '</s>']
    """
    masked = []
    for before, argument in zip(["", *command], command, strict=False):
        name, _, value = argument.partition("=")
        if before.startswith("-") and "=" not in before and _is_secret(before, argument) and argument[:2] != "--":
            masked.append(MASK)
        elif value and _is_secret(name, value):
            masked.append(f"{masked_text(name)}={MASK}")
        else:
            masked.append(masked_text(argument))
    return masked
