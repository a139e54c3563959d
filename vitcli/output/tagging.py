"""Writing each picture's labels into its XMP sidecars. The picture itself is only read."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vitcli.errors import ImageError, OutputError
from vitcli.images.sources import describe
from vitcli.output.partners import Partners
from vitcli.output.text import printable
from vitcli.output.xmp import Packet, embedded_keywords
from vitcli.results import Result
from vitcli.storage.atomic import locked, write_whole
from vitcli.storage.outputs import holds_data, is_stream

EMBEDDED_XMP_WITHIN = 1 << 20
MAX_SIDECAR_BYTES = 64 << 20


@dataclass
class Tagger:
    dry_run: bool = False
    partners: Partners = field(default_factory=Partners)
    changed: int = 0
    present: int = 0

    def tag(self, result: Result) -> Result:
        """Add the chosen labels, and return the result with `keywords` set."""
        if result.error is not None:
            return result
        path = result.source.path
        if result.source.row is not None or not os.path.isfile(path):
            return Result(result.source, error="is not a local file, so it can have no sidecar.")
        result.keywords = [printable(chosen.label).strip() for chosen in result.chosen]
        if not result.keywords:
            return result
        # The raw file is sorted along, perhaps before its own turn, so it gets the keywords now.
        shot = [path, *self.partners.raw_files(path)]
        sidecars = {file: list(map(Path, self.partners.sidecars(file))) for file in shot}
        updates = {
            sidecar: partial(_update, sidecar, file, sidecars[file], result.keywords)
            for file in shot
            for sidecar in sidecars[file]
        }
        try:
            # All are checked before any is written, so that a failure changes nothing.
            stale = [sidecar for sidecar, update in updates.items() if update()]
            for sidecar in [] if self.dry_run else stale:
                with locked(sidecar.resolve(), wait=True):
                    if content := updates[sidecar]():  # again: a parallel run may have added some
                        write_whole(sidecar, content)
        except (ImageError, OutputError) as error:
            return Result(result.source, error=str(error))
        self.changed, self.present = self.changed + bool(stale), self.present + (not stale)
        return result


def _update(sidecar: Path, picture: str, sidecars: list[Path], keywords: list[str]) -> bytes | None:
    """Its new content, if it needs any. A new one starts from what programs have read so far."""
    earlier = next(filter(holds_data, [sidecar, *sidecars]), None)
    try:
        if is_stream(sidecar) or sidecar.is_dir():
            raise ValueError("it is not a regular file")
        if earlier is None:
            with open(picture, "rb") as file:
                packet = embedded_keywords(file.read(EMBEDDED_XMP_WITHIN))
        elif earlier.stat().st_size > MAX_SIDECAR_BYTES:
            raise ValueError(f"it is over {MAX_SIDECAR_BYTES >> 20} MiB")
        else:
            packet = Packet(earlier.read_bytes())
        content = packet.tagged(keywords).content
        if earlier == sidecar and content == packet.content:
            return None
        if earlier == sidecar and not os.access(sidecar, os.W_OK):
            raise ValueError("it is read-only")
    except (OSError, ValueError) as error:
        raise ImageError(
            f"is not tagged, because {earlier or sidecar} cannot take keywords: "
            f"{describe(error)}. Repair that file, or move it away."
        ) from error
    return content
