"""Ed25519 signatures.

A public key is written ``ed25519:`` and its 32 bytes in URL-safe Base64. A private key is a PEM file (PKCS #8).

A record's signature is an object of its own, ``signatures/<SHA-256 of the record's key>/<key id>``: the bytes ``PHS``,
one byte of version, and the signature. What is signed is the record's whole key. That ends in the digest of the
record, which holds the digests of its blobs, so nothing can be changed or moved under another lookup key.
"""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from preheat.entry.digest import of_content
from preheat.errors import SigningError
from preheat.store.base import Store, store_kind

SIGNATURES = "signatures"
# These hold no code, so they are read whoever wrote them.
DATA_KINDS = frozenset({"profiles", "trials", "jobs", "quarantine", "missed", "declined"})
_HEADER = b"PHS\x01"
_SIGNATURE_BYTES = 64
PUBLIC_KEY = re.compile(r"ed25519:[A-Za-z0-9_-]{43}")
_MAX_KEY_FILE_BYTES = 2**16


def _ed25519() -> Any:
    try:
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise SigningError("signatures need the cryptography package: pip install 'preheat[signing]'") from None
    return ed25519


def _read(path: str | os.PathLike[str]) -> bytes:
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(_MAX_KEY_FILE_BYTES)


def _may_be_a_key(text: str) -> bool:
    """Returns whether a text that names no file may hold a key: in PEM, Base64 or hexadecimal."""
    if PUBLIC_KEY.fullmatch(text) or os.path.exists(text):
        return False
    runs = re.findall(r"[A-Za-z0-9+/=_-]{40,}", text)
    # A long path is such a run too, but has few capitals.
    has_base64 = any(sum(map(str.isupper, run)) >= 5 for run in runs)
    return has_base64 or re.search(r"PRIVATE KEY|[0-9a-fA-F]{64}", text) is not None


def shown(given: str | os.PathLike[str]) -> str:
    """Returns the name of a key's file for a message. A key that was given in its place is left out."""
    return "(not shown: it may be a private key)" if _may_be_a_key(os.fspath(given)) else os.fspath(given)


def _key_id(public_key: str) -> str:
    return of_content(public_key.encode())[:16]


def _message(record_key: str) -> bytes:
    # The prefix keeps a signature on anything else from passing for a record's.
    return b"preheat record 1\0" + record_key.encode()


def needs_signature(record_key: str) -> bool:
    return store_kind(record_key) not in DATA_KINDS


def signature_group(record_key: str) -> str:
    """Returns the group of a record's signatures. It hashes the whole key, since one record can lie under two."""
    return f"{SIGNATURES}/{of_content(record_key.encode())}"


def signature_keys(store: Store, record_key: str) -> list[str]:
    """Returns the keys of the signatures that ``store`` has for a record."""
    return store.list(signature_group(record_key))


def is_signature(data: bytes) -> bool:
    """Returns whether the bytes have the form of a signature object, of this version or a later one."""
    if data.startswith(_HEADER):
        return len(data) == len(_HEADER) + _SIGNATURE_BYTES
    return data[:3] == _HEADER[:3] and data[3:4] > _HEADER[3:]


class Signer:
    """A private key."""

    def __init__(self, private_key: Any) -> None:
        self._key = private_key
        raw = private_key.public_key().public_bytes_raw()
        self.public_key: str = "ed25519:" + base64.urlsafe_b64encode(raw).decode().rstrip("=")

    @classmethod
    def generate(cls) -> Signer:
        return cls(_ed25519().Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Signer:
        expected = _ed25519().Ed25519PrivateKey
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        if _may_be_a_key(os.path.expanduser(path)):
            raise SigningError(
                "the signing key must be given as the name of a file, not as its content; no file has that name"
            )
        try:
            key = load_pem_private_key(_read(path), password=None)
        except OSError as error:
            raise SigningError(f"cannot read the signing key {path}: {error.strerror}") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, expected):
            raise SigningError(f"{path} is not an unencrypted Ed25519 private key; `preheat keygen` makes one")
        return cls(key)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the private key to a file that only its owner can read. An existing file is never replaced."""
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        except OSError as error:
            raise SigningError(f"cannot write the key {path}: {error.strerror}") from None

    def sign(self, message: bytes) -> bytes:
        return bytes(self._key.sign(message))

    def sign_record(self, record_key: str) -> tuple[str, bytes]:
        """Returns the key and the content of a record's signature object."""
        return f"{signature_group(record_key)}/{_key_id(self.public_key)}", _HEADER + self.sign(_message(record_key))


def _public_keys(given: str | os.PathLike[str]) -> list[str]:
    """Returns the key in a text, or the keys in a file, one a line. Errors quote none, since it may be private."""
    text = os.fspath(given).strip()
    if text.startswith("ed25519:") or "PRIVATE KEY" in text:
        lines, source = [text], "a value of trusted_keys"
    else:
        try:
            content = _read(text).decode("utf-8-sig", "replace")
        except OSError as error:
            raise SigningError(f"cannot read the trusted key {shown(text)}: {error.strerror}") from None
        lines, source = [line.partition("#")[0].strip() for line in content.splitlines()], text
    keys = list(filter(None, lines))
    if any("PRIVATE KEY" in line for line in keys):
        raise SigningError(f"{source} is a private key; trusted_keys takes the public one")
    if not keys or not all(map(PUBLIC_KEY.fullmatch, keys)):
        raise SigningError(f"{source} is not a public key, which is 'ed25519:' and 43 more characters")
    return keys


class Verifier:
    """The keys that are trusted. Each is given as its text, or as a file that holds it. With none, nothing passes."""

    def __init__(self, trusted_keys: Iterable[str | os.PathLike[str]]) -> None:
        given = [trusted_keys] if isinstance(trusted_keys, str | os.PathLike) else trusted_keys
        self.public_keys = tuple(dict.fromkeys(key for each in given for key in _public_keys(each)))
        self._keys = [
            _ed25519().Ed25519PublicKey.from_public_bytes(base64.urlsafe_b64decode(key.partition(":")[2] + "="))
            for key in self.public_keys
        ]

    @classmethod
    def of(cls, trusted_keys: Sequence[str]) -> Verifier | None:
        """Returns a verifier of these keys, or None if there are none and so no signatures are required."""
        return cls(trusted_keys) if trusted_keys else None

    def accepts(self, message: bytes, signature: bytes) -> bool:
        for key in self._keys:
            from cryptography.exceptions import InvalidSignature

            try:
                key.verify(signature, message)
            except InvalidSignature:
                continue
            return True
        return False

    def accepts_record(self, record_key: str, signature_object: bytes) -> bool:
        signature = signature_object.removeprefix(_HEADER)
        return signature_object.startswith(_HEADER) and self.accepts(_message(record_key), signature)

    def signature_keys(self, record_key: str) -> list[str]:
        """Returns the keys under which the trusted keys' signatures of a record would be stored."""
        return [f"{signature_group(record_key)}/{_key_id(key)}" for key in self.public_keys]

    def trusts(self, store: Store, record_key: str) -> bool:
        """Returns whether a record may be loaded: it holds no code, or ``store`` has a trusted signature for it."""
        return not needs_signature(record_key) or any(
            self.accepts_record(record_key, store.get(key) or b"") for key in self.signature_keys(record_key)
        )
