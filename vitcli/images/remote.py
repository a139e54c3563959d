"""Object stores and other URLs, through fsspec."""

import errno
import os
from typing import Any

from vitcli.errors import UsageError
from vitcli.images.formats import SIGNATURE_BYTES

# Other protocols would turn a line of a path list into a request to any host.
PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs", "file", "memory")


def _locate(url: str) -> tuple[Any, str]:
    protocol = url.split("://")[0]
    if protocol not in PROTOCOLS:
        raise OSError(errno.EINVAL, f"{protocol}:// is not one of {', '.join(PROTOCOLS)}")
    try:
        from fsspec import url_to_fs

        # A cached listing of millions of keys would stay in memory for the whole run.
        filesystem, path = url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        raise UsageError(f"{url}: {error}. Install vitcli with its `remote` extra.") from error
    return filesystem, path


def _call(url: str, method: str, **options: object) -> Any:
    try:
        filesystem, path = _locate(url)
        return getattr(filesystem, method)(path, **options)
    except FileNotFoundError as error:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT)) from error
    except (OSError, UsageError):
        raise
    except Exception as error:  # each store's client has errors of its own
        raise OSError(errno.EIO, str(error)) from error


def download(url: str) -> bytes:
    return bytes(_call(url, "cat_file"))


def first_bytes(url: str) -> bytes:
    return bytes(_call(url, "cat_file", start=0, end=SIGNATURE_BYTES))


def is_folder(url: str) -> bool:
    return bool(_call(url, "info")["type"] == "directory")


def list_folder(url: str) -> list[tuple[str, bool]]:
    """Each entry's name and whether it is a folder, sorted by name."""
    own_path = _locate(url)[1].rstrip("/")
    # A set, because some servers repeat a folder on each page of a listing.
    entries = {
        (path.rpartition("/")[2], entry["type"] == "directory")
        for entry in _call(url, "ls", detail=True)
        if (path := entry["name"].rstrip("/")) != own_path
    }
    return sorted(entries)
