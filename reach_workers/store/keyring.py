"""The keys that come from the secret key, and from the secret keys that it has replaced.

Every signature and every encrypted value starts with a stamp: one byte for the format, and four that name the
key. New values get the current key, and a stored one is read with the key that its stamp names.
"""

import hmac
import os
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# It must rise with any change to what the audit hashes, the fields of `AuditRow` included, or to how.
FORMAT = 1
STAMP_BYTES = 5
_HEADER_BYTES = STAMP_BYTES + 16  # and a salt
_pack = msgspec.msgpack.Encoder().encode


class _DerivedKeys:
    def __init__(self, secret_key: str) -> None:
        secret = secret_key.encode()
        self.signer = blake2b(key=hmac.digest(secret, b"reach audit chain", "sha256"), digest_size=32)
        self.for_arguments = hmac.digest(secret, b"reach audit arguments", "sha256")
        self.for_tokens = hmac.digest(secret, b"reach tokens", "sha256")
        self.stamp = bytes([FORMAT]) + hmac.digest(secret, b"reach audit key id", "sha256")[: STAMP_BYTES - 1]


class Keyring:
    """Signs the audit's chain, and encrypts its arguments and people's tokens."""

    def __init__(self, secret_key: str, *old_keys: str) -> None:
        self._current = _DerivedKeys(secret_key)
        self._by_stamp = {each.stamp: each for each in (*map(_DerivedKeys, old_keys), self._current)}
        self.stamp = self._current.stamp

    def knows(self, stamp: bytes) -> bool:
        return stamp in self._by_stamp

    def sign(self, prefix: bytes, values: tuple[Any, ...], like: bytes | None = None) -> bytes:
        """With the current key. To check a stored signature, pass it as `like`, and compare."""
        keys = self._current if like is None else self._keys_of(like)
        signer = keys.signer.copy()
        signer.update(_pack((prefix, values)))
        return keys.stamp + signer.digest()

    def sealer(self) -> Callable[[int, bytes], bytes]:
        """Encrypts for one transaction. The row's number is the nonce, so a value opens in no other row.

        Each transaction has a key of its own: a rolled-back one's numbers are used again.
        """
        header = self._new_header()
        encrypt = _cipher(self._current.for_arguments, header).encrypt
        return lambda seq, plain: header + encrypt(seq.to_bytes(12), plain, None)

    def unseal(self, seq: int, sealed: bytes) -> bytes:
        cipher = _cipher(self._keys_of(sealed).for_arguments, sealed[:_HEADER_BYTES])
        return cipher.decrypt(seq.to_bytes(12), sealed[_HEADER_BYTES:], None)

    def encrypt(self, plain: bytes, *owner: str) -> bytes:
        """The value opens only for the same `owner`, so nobody can move it to another user's row."""
        header = self._new_header()  # gives each value a key of its own, so the nonce may be fixed
        return header + _cipher(self._current.for_tokens, header).encrypt(bytes(12), plain, _pack(owner))

    def decrypt(self, encrypted: bytes, *owner: str) -> bytes | None:
        """None if it was changed, is someone else's, or was encrypted with a key that is not here."""
        cipher = _cipher(self._keys_of(encrypted).for_tokens, encrypted[:_HEADER_BYTES])
        try:
            return cipher.decrypt(bytes(12), encrypted[_HEADER_BYTES:], _pack(owner))
        except InvalidTag:
            return None

    def _keys_of(self, stamped: bytes) -> _DerivedKeys:
        return self._by_stamp.get(stamp_of(stamped), self._current)

    def _new_header(self) -> bytes:
        return self.stamp + os.urandom(_HEADER_BYTES - STAMP_BYTES)


def stamp_of(stamped: object) -> bytes:
    """Whoever edits a SQLite file can put a value of any type in a column."""
    return stamped[:STAMP_BYTES] if isinstance(stamped, bytes) else b""


def _cipher(key: bytes, header: bytes) -> AESGCM:
    return AESGCM(hmac.digest(key, header, "sha256"))
