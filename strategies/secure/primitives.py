"""The protocol's building blocks, each a call to `cryptography` or pycryptodome.

Every secret is a seed of 128 bits, which is what pycryptodome's Shamir scheme shares.
"""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256, SHA384
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

SEED_BYTES = 16

# It also keeps our signatures apart from those that Flower makes with the same key.
_LABEL = "fal-flower secure aggregation 1: "
_NONCE_BYTES = 12
_CHUNK = 2**18  # bytes of a mask at a time, so that they stay in the cache


def new_seed() -> str:
    return secrets.token_hex(SEED_BYTES)


def derive(secret: str, purpose: str) -> bytes:
    """Return a 256-bit key for one purpose, by HKDF."""
    return HKDF(SHA256(), 32, None, (_LABEL + purpose).encode()).derive(bytes.fromhex(secret))


def public_key(seed: str) -> str:
    return _private_key(seed).public_key().public_bytes_raw().hex()


def agree(seed: str, theirs: str, purpose: str) -> bytes:
    """Return the key that the two ends of an X25519 exchange share."""
    shared = _private_key(seed).exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(theirs)))
    return derive(shared.hex(), purpose)


def encrypt(key: bytes, text: str) -> str:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return (nonce + AESGCM(key).encrypt(nonce, text.encode(), None)).hex()


def decrypt(key: bytes, encrypted: str) -> str:
    """Raises `InvalidTag` or `ValueError` for what was not encrypted with this key."""
    content = bytes.fromhex(encrypted)
    return AESGCM(key).decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], None).decode()


def sign(key: ec.EllipticCurvePrivateKey, statement: str) -> str:
    return key.sign((_LABEL + statement).encode(), ec.ECDSA(SHA384())).hex()


def is_signed(key: ec.EllipticCurvePublicKey, statement: str, signature: str) -> bool:
    try:
        key.verify(bytes.fromhex(signature), (_LABEL + statement).encode(), ec.ECDSA(SHA384()))
    except (InvalidSignature, ValueError):
        return False
    return True


def split(seed: str, needed: int, holders: int) -> list[str]:
    """Return a share for each holder, of which any `needed` give the seed back.

    >>> shares = split("ab" * 16, needed=2, holders=3)
    >>> combine({0: shares[0], 2: shares[2]}) == "ab" * 16
    True
    """
    return [share.hex() for _, share in Shamir.split(needed, holders, bytes.fromhex(seed), False)]


def combine(shares: Mapping[int, str]) -> str:
    """Each share is given under its place in the list that `split` returned."""
    points = [(place + 1, bytes.fromhex(share)) for place, share in shares.items()]
    return Shamir.combine(points, False).hex()


def add_mask(vectors: Iterable[NDArray[Any]], key: bytes, sign: int) -> None:
    """Add the key's AES-CTR stream to unsigned vectors, in place, or subtract it if `sign` < 0."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    zeros, operation = memoryview(bytes(_CHUNK)), np.add if sign > 0 else np.subtract
    for vector in vectors:
        step, dtype = _CHUNK // vector.itemsize, vector.dtype.newbyteorder("<")
        for start in range(0, len(vector), step):
            part = vector[start : start + step]
            operation(part, np.frombuffer(stream.update(zeros[: part.nbytes]), dtype), out=part)


def _private_key(seed: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(seed, "X25519 key"))
