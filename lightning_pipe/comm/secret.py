"""The job's secret, and a view of torch's store that believes only what was written with it.

Anyone who reaches the store's port can read and write every key. So the secret never goes there.
"""

import hmac

from torch.distributed import Store

SIGNATURE_SIZE = 32


class Secret:
    """Random bytes that only the ranks know. `key` is empty until their first group has formed."""

    def __init__(self, key: bytes = b"") -> None:
        self.key = key

    def sign(self, purpose: str, data: bytes) -> bytes:
        return hmac.digest(self.key, purpose.encode() + b"\0" + data, "sha256")

    def has_signed(self, purpose: str, data: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(purpose, data), signature)


class SignedStore:
    """A view of torch's store that signs each value with its key. An unsigned or moved value counts as absent."""

    def __init__(self, store: Store, secret: Secret, prefix: str = "lightning_pipe") -> None:
        self._store, self._secret, self._prefix = store, secret, prefix

    def under(self, name: str) -> "SignedStore":
        return SignedStore(self._store, self._secret, self._path(name))

    def set(self, key: str, value: bytes) -> None:
        self._store.set(self._path(key), self._signed(key, value))  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        """The value, or None. It does not wait, since that would hold a connection which other threads share."""
        return self._verified(key, self._store.get(self._path(key))) if self.has_keys([key]) else None

    def setdefault(self, key: str, value: bytes) -> bytes:
        """Set the key unless a rank has done so, and return what it then holds."""
        found = b""
        while (settled := self._verified(key, found)) is None:
            before = found
            found = self._store.compare_set(self._path(key), found, self._signed(key, value))  # type: ignore[arg-type]
            if found == before:  # the store's way to say that the key has been deleted
                found = b""
        return settled

    def delete(self, key: str) -> None:
        self._store.delete_key(self._path(key))

    def has_keys(self, keys: list[str]) -> bool:
        """Whether all these keys exist, signed or not."""
        return self._store.check([self._path(key) for key in keys])

    def add(self, key: str, amount: int) -> int:
        """A counter, which is not signed."""
        return self._store.add(self._path(key), amount)

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}"

    def _signed(self, key: str, value: bytes) -> bytes:
        return self._secret.sign(self._path(key), value) + value

    def _verified(self, key: str, found: bytes) -> bytes | None:
        signature, value = found[:SIGNATURE_SIZE], found[SIGNATURE_SIZE:]
        return value if self._secret.has_signed(self._path(key), value, signature) else None
