"""The fingerprint that ties a compiled module to its sources. setup.py runs this without torch."""

import hashlib
from pathlib import Path


def compute_source_hash(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("[!.]*")):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu", ".py"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
