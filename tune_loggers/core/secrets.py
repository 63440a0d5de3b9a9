"""The one rule for credentials, used for everything that is written and everything that is read.

1. Any text under a name that ends in password, secret, API key or the like is a credential.
2. So is random-looking text under a name that only contains such a word, or key, token or auth.
3. So are well-known token formats and the password in a URL.
4. A credential that was found once is masked wherever else it occurs in the run, unless it is an ordinary word.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from tune_loggers.core.names import CONFIG

MASK = "***"

# How strongly a name suggests a credential. Names are matched in snake_case, so "--token" is "_token".
_ORDINARY, _IF_RANDOM, _ALWAYS = range(3)
_ALWAYS_NAME = re.compile(
    r"(?:pass_?(?:word|wd|phrase)|secret|secret_key_base|credential|authorization|webhook(?:_?url)?|(?<![a-z])creds"
    r"|^_token|(?<![a-z])pwd?|(?:db|pg|sql|redis|smtp|mail|ftp|proxy|user|admin)_?pass"
    r"|(?:api|access|account|secret|private|auth|bearer|refresh|license|encryption|signing|master|ssh|wandb|comet"
    r"|neptune|openai|anthropic|hf|hub|gitlab|slack|aws|gcp|azure)_?(?:key|token)(?:_?id)?)s?[_\d]*$"
)
_IF_RANDOM_NAME = re.compile(
    r"passw|secret|credential|authentic|(?:key|token|auth|cookie|bearer|signature|(?<![a-z])(?:pass|sig))s?(?![a-z])"
)
_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+")

_WANDB_KEY = re.compile(r"[0-9a-f]{40}")
_WORD_OR_NUMBER = re.compile(r"[A-Za-z]+|\d+|[A-Za-z]{0,12}\d{1,4}[A-Za-z]{0,2}")
# Each choice starts with plain letters, which makes the search several times as quick. The prefix must start a word.
_KNOWN_FORMATS = re.compile(
    r"(?:sk-|sk_live_|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v\d_|AIza)"
    r"(?=[\w-]{0,60}?(?:[A-Za-z\d]{16}|(?:\d[A-Za-z]{1,9}){3}\d))[\w-]{16,}"
    r"|A[KS]IA[0-9A-Z]{16}|eyJ(?<![\w-]eyJ)[\w-]{8,}\.[\w-]+\.[\w-]+"
    r"|hooks\.slack\.com/services/[\w/]+|discord\.com/api/webhooks/[\w/-]+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=\\:,]*(?:-----END [A-Z ]+-----)?"
)
# A colon that is followed by a port number does not start a password.
_URL_LOGIN = re.compile(r"""://([^\s/@:"']*)(?::(?!\d+[/,?])([^\s"']{1,256}))?@""")
#: A quick first test for `_KNOWN_FORMATS` and `_URL_LOGIN`, in a syntax that Arrow's regex engine takes too.
WELL_KNOWN_HINT = re.compile(
    r"://\S*@|sk[-_]|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v|AIza|A[KS]IA|eyJ|hooks\.|discord\.|-BEGIN "
)

# In free text: a word that may name a credential, and then what may be its value.
_HINT = re.compile(rb"(?:pass|pw|secret|cred|key|token|auth|webhook|wandb|sig|cookie|bearer)[\w-]*")
_WORD_CHARS = string.ascii_letters + string.digits + "_-"
_NAME = re.compile(r"(?:api )?[\w-]+", re.IGNORECASE | re.ASCII)
_SEPARATOR = re.compile(
    r"""(?:\\?["']\]?)?(?:(?:: \w+)? *(?P<equals>=+) *|(?P<colon> *: *)|, *(?=["'])|(?: login)? +)"""
    r"(?:(?:Bearer|Basic) )?"
)
_VALUE = re.compile(r"""\\?"([^"\n]*?)\\?"|'([^'\n]*)'|(?![\w.]+[(\["']|[-$<{(\[])([^\s,;&"')}]+)""")
_LONG_WORD = re.compile(r"""\\?["']?([\w+/%.-]{16,}=*)""")
_NEARBY_LONG_WORD = re.compile(r".{0,60}?(?<![\w+/.-])(?=[\w+/-]{0,40}\d)([\w+/-]{16,}=*)", re.DOTALL)
# What follows a credential's name in code or in a sentence, and is not its value.
_NOT_A_VALUE = re.compile(
    r"none|null|true|false|[\d.]{1,3}|\*+|bearer ?|[~.]/.*|/.*\.\w+|\$\{.*|\{\w*\}"
    r"|(?:self|args|cfg|config|settings)\.[\w.]+"
    r"|is|was|or|and|to|in|for|with|not|must|requires|flag|option|argument|",
    re.IGNORECASE,
)

_MIN_REMEMBERED_CHARS, _MAX_REMEMBERED = 6, 1000
_MAX_CACHED_CHARS = 300
_LONG_STRETCH = 500  # A longer stretch of text is not searched again for names, which would take quadratic time.


class Secrets:
    """Masks the credentials of one run, and remembers them. With ``enabled=False`` it changes nothing.

    No method changes its argument. Where there is nothing to mask, the argument itself is returned.

    >>> secrets = Secrets()
    >>> secrets.masked_config({"db": "postgres://me:hunter2@host/x", "pool_token": "cls"})
    {'db': 'postgres://***@host/x', 'pool_token': 'cls'}
    >>> secrets.masked_text("Invalid key: dropout. The server refused hunter2.")
    'Invalid key: dropout. The server refused ***.'
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        #: The credentials found so far, longest first, since one may contain another.
        self.found: tuple[str, ...] = ()

    def masked_config(self, config: Any, name: str = "") -> Any:
        """Mask a plain config, nested or flat, or any plain value that has this flat ``name``."""
        if not self.enabled:
            return config
        found_before = self.found
        masked = self._masked(config, name, _suspicion(name))
        # A credential that was found late in the config may also occur earlier in it.
        return masked if self.found is found_before else self._masked(config, name, _suspicion(name))

    def masked_command(self, command: Sequence[str]) -> list[str]:
        """Mask the arguments of a command line.

        >>> Secrets().masked_command(["train.py", "--hf-token", "abc", "--password=a b", "--eos-token", "</s>"])
        ['train.py', '--hf-token', '***', '--password=***', '--eos-token', '</s>']
        """
        return list(self.masked_config(list(command)))

    def masked_space(self, space: dict[str, Any]) -> dict[str, Any]:
        """Mask the choices in a search space, as the run record holds it."""
        return {
            key: domain | {"values": self.masked_config(domain["values"], key)}
            if isinstance(domain, dict) and "values" in domain
            else domain
            for key, domain in space.items()
        }

    def masked_text(self, text: str) -> str:
        """Mask free text, such as an error, a traceback or a command line."""
        if not self.enabled or len(text) < _MIN_REMEMBERED_CHARS:
            return text
        pieces, position = [], 0
        for start, end, value in _cached_credentials(text) if len(text) <= _MAX_CACHED_CHARS else _credentials(text):
            self._remember(value)
            if start >= position:
                pieces += [text[position:start], MASK]
            position = max(position, end)
        return self._without_found("".join([*pieces, text[position:]]) if pieces else text)

    def masked_result(self, value: Any, tag: str) -> Any:
        """Mask one plain value of a result. Unless its tag suggests a credential, only known ones are masked:
        those that were found before, those of a well-known format, and the login in a URL.

        >>> Secrets().masked_result("abc", "db/password"), Secrets().masked_result("password: abc", "sample")
        ('***', 'password: abc')
        """
        if suggests_credential(tag):
            return self.masked_config(value, tag)
        if type(value) is str:
            is_well_known = _KNOWN_FORMATS.search(value) or _URL_LOGIN.search(value)
            return self.masked_text(value) if is_well_known else self._without_found(value)
        if type(value) is list and not {str, list, dict}.isdisjoint(map(type, value)):
            return [self.masked_result(item, tag) for item in value]
        return {key: self.masked_result(item, key) for key, item in value.items()} if type(value) is dict else value

    def masked_diff(self, diff: bytes) -> tuple[bytes, list[str]]:
        """A git diff without the files that show a credential, and their names. Masking would break ``git apply``."""
        if not self.enabled:
            return diff, []
        files = _credentials_by_file(diff)
        for _, _, values in files:
            for value in values:
                self._remember(value)
        kept, left_out = [], []
        for name, changes, values in files:
            if values or (self.found and self._without_found(text := changes.decode(errors="replace")) != text):
                left_out.append(name)
            else:
                kept.append(changes)
        return b"".join(kept) if left_out else diff, left_out

    def _masked(self, value: Any, name: str, suspicion: int) -> Any:
        """``suspicion`` is the highest of the value's own ``name`` and all the names above it."""
        if isinstance(value, str):
            if not _is_credential(value, name, suspicion):
                return self.masked_text(value)
            self.masked_text(value)  # It may hold a shorter one, as in "Bearer ...".
            self._remember(value)
            return MASK
        if type(value) is dict:
            changes = {}
            for key, item in value.items():
                if item is not None and type(item) is not float and type(item) is not bool:
                    masked = self._masked(item, key, _suspicion(key) if suspicion < _suspicion(key) else suspicion)
                    if masked is not item:
                        changes[key] = masked
            return value | changes if changes else value
        if type(value) is list and not {str, list, dict}.isdisjoint(map(type, value)):
            items = [self._masked_item(*pair, name, suspicion) for pair in zip([None, *value], value, strict=False)]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        if suspicion == _ALWAYS and type(value) is int and value >= 1000 and "pass" in name.lower():
            self._remember(str(value))  # YAML reads a password of digits as a number.
            return MASK
        return value

    def _masked_item(self, previous: Any, item: Any, name: str, suspicion: int) -> Any:
        """A list may be a command, in which a flag names the next item, or a pair of a name and a value."""
        if type(item) is str and suspicion != _ALWAYS:
            flag, equals, value = item.partition("=")
            if equals and _is_name(flag) and _is_credential(value, flag, _suspicion(flag)):
                return f"{flag}={self._masked(value, flag, _ALWAYS)}"
            if type(previous) is str and _is_name(previous) and not item.startswith("--"):
                limit = _ALWAYS if previous.startswith("-") else _IF_RANDOM
                name, suspicion = previous, max(suspicion, min(_suspicion(previous), limit))
        return self._masked(item, name, suspicion)

    def _remember(self, value: str) -> None:
        if value in self.found or len(self.found) >= _MAX_REMEMBERED or _could_be_ordinary(value):
            return
        # It may recur decoded from a URL, escaped in an error, or as Ray spells it in a trial's name.
        spellings = {value, unquote(value), repr(value)[1:-1], re.sub(r"[^\w-]+", "_", value).strip("_")}
        spellings = {spelling for spelling in spellings if not _could_be_ordinary(spelling)}
        self.found = tuple(sorted({*self.found, *spellings}, key=lambda spelling: (-len(spelling), spelling)))

    def _without_found(self, text: str) -> str:
        for value in self.found:
            if value in text:  # A short one is masked only as a whole word.
                whole_word = rf"(?<![A-Za-z\d])(?<!\d\.){re.escape(value)}(?![A-Za-z\d])"
                text = text.replace(value, MASK) if len(value) >= 12 else re.sub(whole_word, MASK, text)
        return text


@lru_cache(maxsize=2**14)
def _suspicion(name: Any) -> int:
    """How strongly a key, a flat key or a flag suggests that its value is a credential."""
    parts = [_WORD_BREAK.sub("_", part).lower() for part in re.split(r"[/.]", str(name)[-_MAX_CACHED_CHARS:])]
    if any(map(_ALWAYS_NAME.search, parts)):
        return _ALWAYS
    return _IF_RANDOM if any(map(_IF_RANDOM_NAME.search, parts)) else _ORDINARY


def suggests_credential(tag: str) -> bool:
    """Whether a result's value under this flat tag is checked as a config's would be."""
    return tag.partition("/")[0] == CONFIG or _suspicion(tag) != _ORDINARY


def _is_name(text: str) -> bool:
    return len(text) <= 100 and re.fullmatch(r"[\w.+-]+", text) is not None


def _is_credential(value: str, name: str, suspicion: int) -> bool:
    if suspicion == _ALWAYS:
        return value not in ("", MASK)
    if len(value) == 40 and "wandb" in str(name).lower() and _WANDB_KEY.fullmatch(value):
        return True
    return suspicion == _IF_RANDOM and _looks_random(value)


def _looks_random(text: str) -> bool:
    """Whether it mixes letters and digits, and not just as names and paths do.

    >>> _looks_random("9f8e7d6c5b4a3f2e1d0c"), _looks_random("resnet50_imagenet_v2")
    (True, False)
    """
    if len(text) < 16 or re.search(r"\s|://|^[.~]*/", text):
        return False
    return sum(len(part) for part in re.findall(r"[A-Za-z\d]+", text) if not _WORD_OR_NUMBER.fullmatch(part)) >= 12


def _could_be_ordinary(value: str) -> bool:
    """Whether the same text may well occur by chance, as a short text, a word or a path does."""
    is_word = value.isalpha() and len(value) < 16 and (value[1:].islower() or value.isupper())
    return len(value) < _MIN_REMEMBERED_CHARS or is_word or (value.startswith("/") and not _looks_random(value[1:]))


def _credentials(text: str, is_python: bool = False) -> list[tuple[int, int, str]]:
    """The start and end of each stretch to mask, in order, with the credential in it. Stretches may overlap."""
    known = _KNOWN_FORMATS.finditer(text)
    found = [(*match.span(), match[0]) for match in known if not text[match.start() - 1 : match.start()].isalnum()]
    for match in _URL_LOGIN.finditer(text):
        user, password = match.groups()
        is_secret = (password.isalnum() or not _NOT_A_VALUE.fullmatch(password)) if password else _looks_random(user)
        if is_secret:
            found.append((match.start(1), match.end() - 1, password or user))
    return sorted(found + [(start, end, text[start:end]) for start, end in _named_values(text, is_python)])


_cached_credentials = lru_cache(maxsize=4096)(_credentials)


def _named_values(text: str, is_python: bool) -> Iterator[tuple[int, int]]:
    """Where credentials follow their names, as in ``password=x``, ``"api_key": "x"`` and ``--token x``."""
    searched_to = 0
    for hint in _HINT.finditer(text.encode("ascii", "replace").lower()):  # One byte for each character.
        before = text[max(hint.start() - 100, 0) : hint.start()].rstrip(_WORD_CHARS).lower()
        start = max(hint.start() - 100, 0) + len(before.removesuffix("api "))
        if hint.end() <= searched_to or not (name := _NAME.match(text, start)):
            continue
        suspicion, separator = _suspicion(name[0]), _SEPARATOR.match(text, name.end())
        if separator and suspicion == _ALWAYS:
            value = _VALUE.match(text, separator.end())
            if value and _is_assigned(name, separator, value, is_python):
                yield value.span(value.lastindex or 0)
            if value and len(value[0]) > _LONG_STRETCH:
                searched_to = value.end()
        word = separator and _LONG_WORD.match(text, separator.end())
        if word and _is_credential(word[1], name[0], min(suspicion, _IF_RANDOM)):
            yield word.span(1)
        # The value may come a little later, as in "API key provided: x", or be one of a list.
        position = max(name.end(), searched_to)
        while suspicion == _ALWAYS and (word := _NEARBY_LONG_WORD.match(text, position)) and _looks_random(word[1]):
            yield word.span(1)
            position = word.end()
        if position - name.end() > _LONG_STRETCH:
            searched_to = position


def _is_assigned(name: re.Match[str], separator: re.Match[str], value: re.Match[str], is_python: bool) -> bool:
    """Whether what follows a credential's name is its value, and not a variable or the rest of a sentence."""
    text, is_quoted, is_flag = value[value.lastindex or 0], not value[3], name[0].startswith("-")
    if _NOT_A_VALUE.fullmatch(text) or not (is_flag or separator["equals"] or separator["colon"]):
        return False
    if is_quoted or (is_flag and not separator["colon"]):
        return True
    if text == name[0] or (is_python and re.fullmatch(r"[A-Za-z_.:\]]+", text)):
        return False
    if separator["equals"] or not _could_be_ordinary(text.rstrip(".:!?")):
        return True
    # After a colon, a plain word is a value only if the two are alone on their line, as in YAML.
    before, after = name.string[max(name.start() - 40, 0) : name.start()], name.string[value.end() : value.end() + 1]
    return after in ("", "\n", "\r") and not before.rpartition("\n")[2].strip("+- \t")


def files_of_diff(diff: bytes) -> list[tuple[str, bytes]]:
    """The name of each file in a git diff, and its part of the diff."""
    parts = filter(None, re.split(rb"(?m)^(?=diff --git )", diff))
    return [(re.split(rb' "?b/', p.partition(b"\n")[0])[-1].rstrip(b'"').decode(errors="replace"), p) for p in parts]


@lru_cache(maxsize=2)  # Every trial of a sweep asks about the same diff.
def _credentials_by_file(diff: bytes) -> list[tuple[str, bytes, list[str]]]:
    """As `files_of_diff`, and the credentials in each part."""
    files = []
    for name, changes in files_of_diff(diff):
        lines = changes.decode(errors="replace").partition("\nGIT binary patch\n")[0].partition("\n@@")[2]
        files.append((name, changes, [value for _, _, value in _credentials(lines, name.endswith((".py", ".ipynb")))]))
    return files
