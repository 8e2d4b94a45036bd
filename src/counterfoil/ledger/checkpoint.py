"""Checkpoints as C2SP signed notes (c2sp.org/tlog-checkpoint and c2sp.org/signed-note), with Ed25519."""

import re
from base64 import b64decode, b64encode
from dataclasses import dataclass
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from counterfoil.ledger.errors import Tampered, Unverifiable

_ED25519 = b"\x01"
_BASE64 = r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_KEY = re.compile(r"([^\s+]+)\+[0-9a-f]{8}\+([A-Za-z0-9+/]{44})")
_NOTE = re.compile(
    rf"(?P<body>(?P<origin>.+)\n(?P<size>0|[1-9][0-9]{{0,17}})\n(?P<root>[A-Za-z0-9+/]{{43}}=)\n(?:.+\n)*)"
    rf"\n(?P<signatures>(?:\u2014 \S+ {_BASE64}\n)+)"
)


@dataclass(frozen=True)
class VerifierKey:
    """A ledger's name and its Ed25519 public key. `str()` gives the form that users copy."""

    name: str
    public: bytes

    @classmethod
    def parse(cls, text: str) -> "VerifierKey":
        found = _KEY.fullmatch(text := text.strip())
        if found is None or str(key := cls(found[1], b64decode(found[2])[1:])) != text:
            raise Unverifiable("is not a verifier key, such as /api/ledger/key gives")
        return key

    @property
    def id(self) -> bytes:
        return sha256(self.name.encode(errors="replace") + b"\n" + _ED25519 + self.public).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{b64encode(_ED25519 + self.public).decode()}"


@dataclass(frozen=True)
class Checkpoint:
    """A signed statement of the ledger's size and root hash."""

    origin: str
    size: int
    root: bytes
    body: str  # what is signed
    signatures: tuple[tuple[str, bytes], ...]

    @classmethod
    def parse(cls, text: str) -> "Checkpoint":
        tidied = "".join(f"{line.strip()}\n" for line in text.strip().split("\n"))  # a mail may have padded it
        if (found := _NOTE.fullmatch(tidied)) is None:
            raise Unverifiable("is not a signed checkpoint, such as /api/ledger/checkpoint gives")
        lines = (line.split(" ") for line in found["signatures"].splitlines())
        signatures = tuple((name, b64decode(signature)) for _, name, signature in lines)
        return cls(found["origin"], int(found["size"]), b64decode(found["root"]), found["body"], signatures)

    def is_signed_by(self, key: VerifierKey) -> bool:
        """Return whether it has a signature by this key. Raise `Tampered` if that signature is invalid."""
        signatures = [
            signature[4:] for name, signature in self.signatures if (name, signature[:4]) == (key.name, key.id)
        ]
        try:
            for signature in signatures:
                Ed25519PublicKey.from_public_bytes(key.public).verify(signature, self.body.encode())
        except InvalidSignature:
            raise Tampered(f"The checkpoint of size {self.size:,} does not match its signature.") from None
        return bool(signatures)


class Signer:
    """Signs checkpoints with a private key that is derived from a seed."""

    def __init__(self, origin: str, seed: bytes) -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(seed)
        self.key = VerifierKey(origin, self._private.public_key().public_bytes_raw())

    def sign(self, size: int, root: bytes) -> str:
        body = f"{self.key.name}\n{size}\n{b64encode(root).decode()}\n"
        signature = b64encode(self.key.id + self._private.sign(body.encode())).decode()
        return f"{body}\n\u2014 {self.key.name} {signature}\n"
