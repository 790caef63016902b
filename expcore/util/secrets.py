"""Keeps passwords and tokens out of what expcore writes.

A hidden setting is lost to `expcore.load` and changes the bytes of results. So where a name is also used for
ordinary settings, as `*_key` and `*_token` are, the value must look like a credential too.

These count as secrets:
- text under a name such as `password`, `db_pass`, `api_key`, `secret`, `token` or `hf_token`.
- a known service's key, such as `--wandb-key`, with 12 letters and digits in a row.
- a UUID, or 24 random characters, under any other `*key` or `*token`.
- a known format under any name: `sk-...`, `hf_...`, `ghp_...`, `AKIA...`, a JWT or a private key.
- a login or a token in a URL.
- the value, of 8 characters or more, of a secret variable or option, wherever it appears.
"""

import hashlib
import os
import re
import shlex
import sys
import traceback
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from functools import cache
from typing import Any

HIDDEN = "***"
_SHORTEST = 8  # a shorter value, such as "true", would hide ordinary words
_PRIVATE_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".pgpass", ".pypirc", ".npmrc"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*"),
    *("*credentials", "*credentials*.json", "client_secret*.json", "*service?account*.json"),
    *("secrets.json", "secrets.toml", "secrets.y*ml", "kaggle.json", ".comet.config", ".s3cfg", ".boto"),
)
_VARIABLE = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|API_?KEY|ACCESS_KEY)(_|$)|_(KEY|PAT)$", re.I
)
# Any text under one of these names is a secret.
_SECRET_NAME = re.compile(
    r"(^|[-_.])(password|passwd|passphrase|secret|(api|access|secret)[-_]?key"
    r"|(access|api|auth|bearer|hf|hub|github)[-_]token"
    r"|(db|database|mysql|postgres|pg|redis|mongo|smtp|mail|ftp|ssh|proxy|admin)[-_.](pass|pwd|pw))$"
    r"|(^-*|\.)token$",
    re.I,
)
# Under these, a value is a secret if it has 12 letters and digits in a row, with a digit among them.
_SERVICE_NAME = re.compile(
    r"(^|[-_.])(wandb|neptune|comet|mlflow|clearml|kaggle|hf|huggingface|openai|anthropic|gemini|cohere"
    r"|aws|azure|gcp|google|github|gitlab|slack|telegram|discord|bot|auth|private|license)[-_.]?(key|token|pat)$",
    re.I,
)
# Under these, a value is a secret only if it looks random. A cache key does, and is no secret.
_AMBIGUOUS_NAME = re.compile(
    r"(?<!cache.)(?<!hash.)(?<!public.)(key|token|secret|pass|pwd|auth|authorization|credentials?)$", re.I
)
# These are secrets wherever they appear.
_KNOWN_FORMAT = re.compile(
    r"\b(sk-(?=[\w-]{0,99}[a-zA-Z0-9]{20})[\w-]+|hf_[a-zA-Z0-9]{30,}|gh[pousr]_[a-zA-Z0-9]{30,}"
    r"|(github_pat_|glpat-|wandb_v1_|xox[abprs]-|AIza)[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b"
    r"|(?<!-)eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+|(?<=Bearer )(?=[\w.+/-]*\d)[\w.+/=-]{16,}"
    r"|(?<=wandb login )\w{40,}|(?<=hooks\.slack\.com/services/)[\w/]{20,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)+[\w\s+/=\\:,-]{40,}"
)
# This finds `name = value`, `"name": "value"`, `env["name"] = value`, `("name", "value")` and `--name value`.
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?=(?P<name>(?P<option>--)?[\w.-]+)"
    r"""(?:["']?\]?(?:: str)? *[:=] *|["'], *(?:default=)?(?=["'])|(?(option) +|(?!)))["']?"""
    r"(?P<value>(?=[\w+/-]*\d)[\w+/-]{16,}+=*+)(?![(\[]|\.\w))"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"([?&][\w-]*(?:token|key|secret|password|sig|signature)=)[^&\s'\"]+", re.I)
# This matches source text, where a name, a placeholder or an expression is no secret.
_WRITTEN_OUT = re.compile(
    r"://[^/\s{$<]+:[^/\s{$<]{8,}@"
    r"|(token|password|passwd|secret|(api|access|secret)[-_]?key)[\"']?\s*[:=]\s*[\"']?(?=[\w+/-]*\d)[\w+/-]{16,}"
    r"|passw(or)?d[\"']? *[:=] *[\"'][^\s\"'{$<]{6,}[\"']",
    re.I,
)


def is_private_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _PRIVATE_FILES)


def contains_secret(source: str) -> bool:
    return bool(_WRITTEN_OUT.search(source)) or _hide_values(source) != source


def contains_hidden(value: Any) -> bool:
    """Say whether stored text was hidden, wholly or in part. Text with its own `***` looks the same."""
    return isinstance(value, str) and HIDDEN in value


def without_hidden(value: Any) -> Any:
    """Drop the hidden values from stored settings, so that no code takes `***` for a value."""
    if isinstance(value, dict):
        hidden = [
            key
            for key, item in value.items()
            if any(map(contains_hidden, item if isinstance(item, list) else [item]))
        ]
        return {key: without_hidden(item) for key, item in value.items() if key not in hidden}
    return [without_hidden(item) for item in value] if isinstance(value, list) else value


def environment_secrets() -> list[str]:
    """List the secrets in this process's environment variables and command line, longest first."""
    values = [text for name, text in os.environ.items() if _is_secret_variable(name, text)]
    values += _secret_arguments(sys.argv).values()
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)


def recordable_value(name: str, value: str | None) -> str | None:
    """Return a variable's value, or for a secret a hash that is slow to guess and tells two values apart."""
    if not value or not (_is_secret_variable(name, value) or redact(value) != value):
        return value
    return "hash:" + hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 200_000, 8).hex()


def is_secret_setting(key: str, value: Any) -> bool:
    """Tell whether a setting is a secret. A URL's login is one only if it has a password or a token."""
    if not isinstance(value, str) or not value:
        return False
    shown = re.sub(r"(?<=://)[\w.-]{1,24}@", "", value)
    return bool(redact_settings(shown, re.sub(r"\[\d+\]", "", key)) != shown)


def redact(text: str) -> str:
    """Hide each secret that can be recognised in `text`, and the logins and tokens in its URLs."""
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", _hide_values(text)))


def safe_traceback(error: BaseException) -> str:
    return redact("".join(traceback.format_exception(error)))


def redact_settings(value: Any, name: str = "") -> Any:
    """Redact nested settings, and also hide text under a name such as `api_key`."""
    if isinstance(value, Mapping):
        return {key: redact_settings(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_settings(item, name) for item in value]
    if isinstance(value, str):
        # A `token` such as cls belongs to a vocabulary.
        is_word = name.lower().rpartition(".")[2] == "token" and re.fullmatch(r"\W?[a-zA-Z_]{1,12}\W?", value)
        return HIDDEN if _is_secret(name, value) and not is_word else redact(value)
    return value


def redact_command(words: Sequence[str]) -> str:
    """Quote a command line for a shell, and hide the values of options such as `--token`."""
    shown = [redact(word) for word in words]
    for index, secret in _secret_arguments(words).items():
        shown[index] = words[index].removesuffix(secret) + HIDDEN
    return shlex.join(shown)


def _secret_arguments(words: Sequence[str]) -> dict[int, str]:
    """Find the secrets given as `name=value` or `--name value`, by the index of their word."""
    found = {}
    for index, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and _is_secret(before, word):
            found[index] = word
        elif equals and _is_secret(name, value):
            found[index] = value
    return found


def _hide_values(text: str) -> str:
    assigned = [value for name, _, value in _ASSIGNMENT.findall(text) if _is_secret(name, value)]
    for secret in [*environment_secrets(), *assigned]:
        text = text.replace(secret, HIDDEN)
    return _KNOWN_FORMAT.sub(HIDDEN, text)


@cache  # Every redacted string asks this of every variable.
def _is_secret_variable(name: str, value: str) -> bool:
    return bool(_VARIABLE.search(name)) or _is_secret(name, value)


def _is_secret(name: str, value: str) -> bool:
    if name.lower().endswith("token") and re.fullmatch(r"<.*>|\[.*\]", value):  # <|endoftext|>, [unused1]
        return False
    if _SECRET_NAME.search(name):
        return True
    if _SERVICE_NAME.search(name) and re.search(r"(?=[a-z]*\d)[a-z\d]{12}", value, re.I):
        return True
    return bool(_AMBIGUOUS_NAME.search(name)) and _looks_random(value)


def _looks_random(value: str) -> bool:
    """Tell a generated key from a name such as resnet50layer4features, whose words are longer."""
    if re.fullmatch(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", value, re.I):
        return True
    if not re.fullmatch(r"[\w+/=-]+", value):
        return False
    run = max(re.split(r"[-_/=]", value), key=len)
    words = re.findall(r"\d+|[A-Z]?[a-z]+|[A-Z]+", run)
    return len(run) >= 24 and (len(run) < 3 * len(words) or sum(map(str.isdigit, run)) >= 10)
