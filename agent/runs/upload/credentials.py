"""Which files are credentials, by name or by content. They are not sent, and a model may not read them."""

import os
import re
import stat
from pathlib import Path

from agent.core.secrets import find

MAX_BYTES = 2**16  # A larger file is not read: no key comes near this.

# What a program is made of. It is sent whatever it is called, and whatever it quotes.
_SOURCE = (".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".so")
_TEXT = r"(\.(txt|json|ya?ml|toml|ini|cfg|conf|properties))?"
_NAME = re.compile(
    rf"""(
      \.(ssh|aws|azure|kube|gnupg|kaggle|netrc|git-credentials|pypirc|npmrc|pgpass|s3cfg|boto|dockercfg|htpasswd)
    | \.(envrc|env\..*|vault-token|databrickscfg|modal\.toml|comet\.config|ossutilconfig)
    | _netrc | kaggle\.json | rclone\.conf | kubeconfig{_TEXT} | stored_tokens | (credentials|access_tokens)\.db
    | id_(rsa|dsa|ecdsa|ed25519).* | client_secret.*\.json | token\.pickle | rootkey\.csv
    | \.?(token|secret|credentials?|creds|passwords?|passwd){_TEXT} | \.?secrets(\.(local|dev|prod))?{_TEXT}
    )(\.(bak|old|orig)|~)?""",
    re.VERBOSE,
)
_ENDING = re.compile(
    rf"""(
      \.(env|pem|key|p8|p12|pfx|pkcs12|ppk|jks|keystore|kdbx|keytab|secrets?)
    | (credentials|accesskeys)\.csv
    | (?<![a-z])(
          credentials | service[-_]?account([-_]key)? | (api|access|secret|private|wandb|openai)[-_]?keys?
        | (hf|huggingface|hub|api|access|auth|github|gh|wandb)[-_]?token
      ){_TEXT}
    )(\.(bak|old|orig)|~)?$""",
    re.VERBOSE,
)
# Most names in a data set have none of these, and this is far quicker to rule out.
_HINT = re.compile(
    r"^[._]|id_|key|token|secret|cred|passw|account|kaggle|rclone|kube|\.(env|pem|p8|p12|pfx|pk|ppk|jks|kdbx)"
)
_FOLDERS = {"secrets", "credentials", ".secrets", ".credentials", ".ssh", ".aws", ".azure", ".kube", ".gnupg"}
_START = re.compile(
    rb"""
      PuTTY-User-Key-File-\d | openssh-key-v1\0
    # DER: a key is a sequence that starts with a version, and PKCS 12 one that starts with 3. No certificate does.
    | \x30([\x20-\x80]|\x81.|\x82..)\x02\x01
      (\x00\x30.\x06 | \x00\x02[\x41\x81\x82] | \x01\x04[\x1c-\x42] | \x03\x30[\x80-\x82])
    | \x30(\x81.|\x82..)\x30.{1,2}\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05  # Encrypted PKCS 8.
    | \xfe\xed\xfe\xed\0\0\0  # A Java key store.
    | \s*\{(?=.*"kty"\s*:).*"d"\s*:\s*"[\w-]{20}  # A JSON web key's private part.
    | \s*\{(?=.*"(client_secret|refresh_token|clientSecret|SecretAccessKey)"\s*:\s*"[^"]{8})
    | \s*\{\s*"username"\s*:\s*"[^"]*"\s*,\s*"key"\s*:\s*"\w{32}"\s*\}  # Kaggle's.
    | \s*\{\s*"auths"\s*:.*"auth"\s*:  # Docker's.
    | (\xef\xbb\xbf)?[\w\ ,]*Access\ key\ ID,Secret\ access\ key
    | https?://[^\s/:@]+:[^\s/@]+@[\w.:-]+/?(\r?\n|\Z)  # As git stores them.
    | machine\s+\S+\s+login\s+\S+\s+password\s
    """,
    re.VERBOSE | re.DOTALL,
)
# Apart, since each is then found by its first word, which is many times quicker.
_WITHIN = (
    re.compile(rb"BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-{4,5}(\s*\Z|\s*\n|\\r|\\n)"),
    re.compile(rb"AGE-SECRET-KEY-1[0-9A-Z]{58}"),
    re.compile(rb"aws_secret_access_key[ \t]*=[ \t]*[\w/+]{8}"),
    re.compile(rb"client-key-data: *[\w/+]{8}"),
)
_TOKENS = re.compile(rb"\s*[\w.-]{20,}\s*|(?:[ \t]*+(?:#.*+|(?:export )?[A-Z][A-Z0-9_]*+=.*+)?(?:\r?\n|\Z))++")
CONTENT_RULES = b"".join(rule.pattern for rule in (_START, *_WITHIN, _TOKENS))
# The files that name a package index or a repository, and a URL there with a password that is no ${VARIABLE}.
_NAMES_INDEXES = re.compile(r"(requirements|constraints)[\w./-]*\.(txt|in)$|/(pip\.conf|(uv|pyproject)\.toml)$")
_LOGIN = re.compile(rb"(?m)^[^#\n]*https?://([^\s/@:$]*:[^\s/@$]+|[\w-]{20,})@")
_PUBLIC = re.compile(rb"-----BEGIN (CERTIFICATE|[A-Z ]*PUBLIC KEY)")


def is_credential(path: Path) -> bool:
    """Whether a file, or the file that it links to, is a credential."""
    names = {str(path), os.path.realpath(path)}
    return any(named_like_one(*os.path.split(name)) for name in names) or holds_one(str(path))


def named_like_one(folder: str, name: str) -> bool:
    lower = name.lower()
    in_their_folder = folder.rpartition("/")[2] in _FOLDERS
    if not (in_their_folder or _HINT.search(lower)) or lower.endswith((*_SOURCE, ".pub")):
        return False
    path = f"{folder}/{name}"
    if os.path.isdir(path):  # `token/` may be a package, or a class of pictures.
        return lower.startswith(".") and bool(_NAME.fullmatch(lower))
    if lower.endswith((".pem", ".key", ".crt")) and _PUBLIC.search(text := _small_text(path)):
        return b"PRIVATE KEY" in text
    is_text_there = in_their_folder and re.fullmatch(r"[^.]*" + _TEXT, lower)
    return bool(is_text_there or _NAME.fullmatch(lower) or _ENDING.search(lower))


def holds_one(path: str) -> bool:
    text = b"" if path.endswith(_SOURCE) else _small_text(path, MAX_BYTES)
    if b"@" in text and _NAMES_INDEXES.search(path) and _LOGIN.search(text):
        return True
    return bool(_START.match(text)) or any(rule.search(text) for rule in _WITHIN) or _is_only_tokens(text)


def _is_only_tokens(text: bytes) -> bool:
    """Whether the text is a bare token, or a list of variables of which one is a token."""
    if len(text) > 2**12 or not _TOKENS.fullmatch(text):
        return False
    return bool(find(text))


def _small_text(path: str, limit: int = 2**20) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return b""
        with open(path, "rb", buffering=0) as file:
            return file.read(limit)
    except (OSError, ValueError):  # Then it cannot be sent either.
        return b""
