"""A random secret that the ranks share, and its use to sign values in torch's key-value store.

Anyone who reaches that store's port can read and write every key, so the secret never goes there.
"""

import hmac

from torch.distributed import Store

SIGNATURE_SIZE = 32


class Secret:
    """An HMAC key that only the job's ranks know, to authenticate each other. Empty until rank 0 has broadcast it."""

    def __init__(self, key: bytes = b"") -> None:
        self.key = key

    def sign(self, purpose: str, data: bytes) -> bytes:
        return hmac.digest(self.key, purpose.encode() + b"\0" + data, "sha256")

    def has_signed(self, purpose: str, data: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(purpose, data), signature)


class SignedStore:
    """Wraps torch's key-value store, and signs what it writes with the job's secret, so that outsiders cannot forge it.

    A value without a valid signature for its key counts as absent.
    """

    def __init__(self, store: Store, secret: Secret, prefix: str = "lightning_pipe") -> None:
        self._store, self._secret, self._prefix = store, secret, prefix

    def under(self, name: str) -> "SignedStore":
        return SignedStore(self._store, self._secret, self._path(name))

    def set(self, key: str, value: bytes) -> None:
        self._store.set(self._path(key), self._signed(key, value))  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        """A key's value in torch's key-value store, or None if it is absent or its signature is wrong.

        It does not wait for the key to appear, which would block other threads' use of that store.
        """
        return self._verified(key, self._store.get(self._path(key))) if self.has_keys([key]) else None

    def setdefault(self, key: str, value: bytes) -> bytes:
        """Set a key in torch's key-value store unless it has a validly signed value, and return what it holds."""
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
        """Whether all these keys exist in torch's key-value store. Their signatures are not checked."""
        return self._store.check([self._path(key) for key in keys])

    def add(self, key: str, amount: int) -> int:
        """Add to a counter in torch's key-value store, and return its new value. Counters are not signed."""
        return self._store.add(self._path(key), amount)

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}"

    def _signed(self, key: str, value: bytes) -> bytes:
        return self._secret.sign(self._path(key), value) + value

    def _verified(self, key: str, found: bytes) -> bytes | None:
        signature, value = found[:SIGNATURE_SIZE], found[SIGNATURE_SIZE:]
        return value if self._secret.has_signed(self._path(key), value, signature) else None
