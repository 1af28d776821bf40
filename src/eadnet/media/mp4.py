"""Repairing a fragmented MP4 file whose writer was killed or ran out of disk space."""

import os
from pathlib import Path

_BOX_HEADER_BYTES = 8


def trim_to_complete_fragments(path: Path) -> bool:
    """Truncate the file after its last complete `mdat` box. Return whether it has one."""
    with path.open("rb+") as file:
        file_size = file.seek(0, os.SEEK_END)
        box_start = playable_size = 0
        while box_start + _BOX_HEADER_BYTES <= file_size:
            file.seek(box_start)
            box_size, box_type = int.from_bytes(file.read(4)), file.read(4)
            box_start += box_size
            if box_size < _BOX_HEADER_BYTES or box_start > file_size:
                break
            if box_type == b"mdat":
                playable_size = box_start
        file.truncate(playable_size)
    return playable_size > 0
