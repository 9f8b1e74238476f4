"""A network's name, for files and for C. Different names stay different in both."""

import os
import re
import zlib
from urllib.parse import quote


def name_from_stem(stem: str) -> str:
    """The stem of a spec's file, with %XX for whatever could end a comment, leave a folder or steer a terminal."""

    def kept(character: str) -> bool:
        return character.isprintable() and (not character.isascii() or character.isalnum() or character in "_-+. ")

    name = "".join(character if kept(character) else quote(os.fsencode(character), safe="") for character in stem)
    return re.sub(r"^\.", "%2E", name)


def c_name(name: str) -> str:
    """The name itself if it can be part of a C identifier; else what of it can, and a checksum of the whole."""
    folded = re.sub(r"\W+", "_", name, flags=re.ASCII)
    if folded == name:
        return name
    return f"{folded.strip('_')}_{zlib.crc32(name.encode()):08x}".lstrip("_")
