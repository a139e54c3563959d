"""Object stores and other URLs, through fsspec."""

import errno
import os
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from vitcli.errors import UsageError
from vitcli.images.formats import SIGNATURE_BYTES
from vitcli.images.sources import describe

# Other protocols would turn a line of a path list into a request to any host.
PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs", "file", "memory")
# More than any run's threads, which are the real limit. botocore's own is 10.
S3_CONNECTIONS = 4096
# What the stores call an object's version, best first.
VERSION_FIELDS = ("ETag", "etag", "mtime", "LastModified", "last_modified")


class Entry(NamedTuple):
    name: str
    is_folder: bool
    stamp: str
    """What `stamp` gives for it; empty for a folder."""


def _locate(url: str, **options: object) -> tuple[Any, str]:
    protocol = url.split("://")[0]
    if protocol not in PROTOCOLS:
        raise OSError(errno.EINVAL, f"{protocol}:// is not one of {', '.join(PROTOCOLS)}")
    try:
        import fsspec

        if protocol == "s3":
            users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": S3_CONNECTIONS} | users
            options["max_concurrency"] = 1  # with more, it first asks for each object's size
        # fsspec would read what follows `::` in a key as a second URL.
        store = url.partition("::")[0]
        # A cached listing of millions of keys would stay in memory for the whole run.
        filesystem, _ = fsspec.url_to_fs(store, use_listings_cache=False, **options)
    except ImportError as error:
        raise UsageError(f"{url}: {error}. Install vitcli with its `remote` extra.") from error
    return filesystem, filesystem._strip_protocol(url)


def _call(url: str, method: str, *, unsigned: bool = False, **options: object) -> Any:
    try:
        filesystem, path = _locate(url, anon=True) if unsigned else _locate(url)
        return getattr(filesystem, method)(path, **options)
    except FileNotFoundError as error:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT)) from error
    except (OSError, UsageError) as error:
        if unsigned:
            cause = f"no AWS credentials were found, and without any: {describe(error)}"
            raise OSError(errno.EACCES, cause.rstrip(".")) from error
        raise
    except MemoryError:
        raise
    except Exception as error:  # each store's client has errors of its own
        # Nothing was sent yet, and the bucket may be public. gcsfs does this by itself.
        if type(error).__name__ == "NoCredentialsError" and not unsigned:
            return _call(url, method, unsigned=True, **options)
        raise OSError(errno.EIO, str(error)) from error


def download(url: str) -> bytes:
    return bytes(_call(url, "cat_file"))


def first_bytes(url: str) -> bytes:
    return bytes(_call(url, "cat_file", start=0, end=SIGNATURE_BYTES))


def is_folder(url: str) -> bool:
    return bool(_call(url, "info")["type"] == "directory")


def stamp(url: str) -> str:
    """Changes when the object does: its size, and its ETag or else its time of modification."""
    return _stamp_of(url, _call(url, "info"))


def list_folder(url: str) -> list[Entry]:
    """Sorted by name."""
    listing = _call(url, "ls", detail=True)
    own_path = _locate(url)[1].rstrip("/")
    # A set, because some servers repeat a folder on each page of a listing.
    entries = {
        Entry(path.rpartition("/")[2], details["type"] == "directory", _stamp_of(url, details))
        for details in listing
        if (path := details["name"].rstrip("/")) != own_path
    }
    return sorted(entries)


def _stamp_of(url: str, details: dict[str, Any]) -> str:
    """`url` is any in the object's store."""
    if details["type"] == "directory":
        return ""
    version = next(filter(None, map(details.get, VERSION_FIELDS)), None)
    if version is None:  # memory:// lists only the time of creation, which a rewrite keeps
        version = _call(f"{url.partition('://')[0]}://{details['name']}", "modified")
    # A listing and a look at one object spell the same version differently.
    if isinstance(version, datetime):
        version = version.timestamp()
        if "LastModified" in details:  # HTTP's header has whole seconds
            version = int(version)
    return quote(f"{details['size']}:{version}".replace('"', ""), safe=":")
