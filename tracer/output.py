"""Where our own files go, and writing a file whole or not at all."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TRACER_CACHE_DIR"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("transformer-tracer")


def write_whole(path: Path, content: bytes) -> None:
    """Write beside the file, then swap: a reader or a crash sees the old content or the new."""
    draft = path.with_name(f".{os.urandom(6).hex()}.part")
    try:
        draft.write_bytes(content)
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
