"""Short fingerprints of plain values."""

import hashlib


def digest(*parts: object) -> str:
    """Stored files hold these, so the recipe must never change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
