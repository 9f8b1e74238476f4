"""Which pictures `napc run` reads together, and where their results go. No result lands on another file
of the same call, or on a picture from elsewhere."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from napc.images import is_original, is_picture
from napc_runtime import ArgumentError
from napc_runtime.arguments import unknown

Pictures = Mapping[str, Path]  # by the input that reads each


class Job(NamedTuple):
    pictures: Pictures
    results: Mapping[tuple[str, int], Path]  # by output and frame


def plan_jobs(
    words: Sequence[str], inputs: Sequence[str], outputs: Sequence[str], frames: int, out: str, suffix: str
) -> list[Job]:
    """`frames` is how many steps of each output are written; `suffix` ends the names in a folder."""
    named = _by_input(words, inputs)
    files = {name: _expand(paths) for name, paths in named.items()}
    lead = max(files, key=lambda name: len(files[name]), default=None)
    groups = _group(files, lead) if lead else [{}]
    place = Path(out)
    if os.path.isdir(out) or out.endswith(os.sep):  # noqa: PTH112 (Path's raises on a long name)
        is_file = False
    elif len(groups) > 1 or any(os.path.isdir(path) for paths in named.values() for path in paths):  # noqa: PTH112
        is_file = False
        if is_picture(place):
            raise ArgumentError(f"{out} names one file, but these inputs need a folder; pass -o DIR")
    else:
        is_file = bool(place.suffix)
    if is_file:
        folder, stems, suffix = place.parent, [place.stem], place.suffix
    elif os.path.isfile(out):  # noqa: PTH113
        raise ArgumentError(f"{out} is a file, but the results need a folder; pass another to -o")
    else:
        folder, stems = place, _distinct_stems(files[lead]) if lead else ["result"]

    # Neither part holds a hyphen, so different stems never give the same name.
    endings = {
        (output, frame): f"-{output}" * (len(outputs) > 1) + f"-{frame + 1:0{len(str(frames))}}" * (frames > 1)
        for output in outputs
        for frame in range(frames)
    }
    jobs = [
        Job(group, {key: folder / f"{stem}{ending}{suffix}" for key, ending in endings.items()})
        for group, stem in zip(groups, stems, strict=True)
    ]
    read = {identity for _, identity in _existing(path for paths in files.values() for path in paths)}
    for path, identity in _existing(path for job in jobs for path in job.results.values()):
        if identity in read:
            raise ArgumentError(f"{path} is an input, and a result would overwrite it; pass another -o")
        if is_original(path):
            raise ArgumentError(f"{path} is a picture that napc did not write; move it away, or pass another -o")
    return jobs


def _by_input(words: Sequence[str], inputs: Sequence[str]) -> dict[str, list[Path]]:
    named: dict[str, list[Path]] = {name: [] for name in inputs}
    usage = " ".join(f"{name}=PICTURE" for name in inputs) if len(inputs) > 1 else "a picture or a folder"
    for word in words:
        name, equals, path = word.partition("=")
        if not inputs:
            raise ArgumentError(f"{word}: the network has no input; pass no picture")
        if equals and name.isidentifier() and not os.path.lexists(word):
            if name not in named:
                raise ArgumentError(f"{word}: {unknown('input', name, inputs)}")
            if not path:
                raise ArgumentError(f"{word}: the picture is missing after the equals sign")
            # A shell does not always expand a tilde after an equals sign.
            named[name].append(Path(os.path.expanduser(path)))  # noqa: PTH111 (Path's raises on ~nobody)
        elif len(inputs) > 1:
            raise ArgumentError(f"{word}: the network has {len(inputs)} inputs, so name each: {usage}")
        else:
            named[inputs[0]].append(Path(word))
    for name, paths in named.items():
        if not paths:
            raise ArgumentError(f'input "{name}" has no picture; pass {usage}')
    return named


def _expand(paths: Iterable[Path]) -> list[Path]:
    """Each folder gives way to the pictures that lie directly in it."""
    files = []
    for path in paths:
        try:
            entries = sorted(path.iterdir())
        except (NotADirectoryError, FileNotFoundError):
            files.append(path)  # reading it will say what is wrong
            continue
        except OSError as error:
            raise ArgumentError(f"{path}: cannot be read: {error.strerror}") from None
        visible = [entry for entry in entries if not entry.name.startswith(".")]
        if not (pictures := [e for e in visible if is_picture(e) and not e.is_dir()]):
            raise ArgumentError(f"{path}: no picture lies directly in this folder")
        files += pictures
    return list(dict.fromkeys(files))


def _group(files: Mapping[str, list[Path]], lead: str) -> list[dict[str, Path]]:
    """One group for each of the lead's pictures. Another input brings its only picture, or the namesake."""
    groups = [{lead: path} for path in files[lead]]
    for name, paths in files.items():
        by_stem = defaultdict(list)
        for path in paths:
            by_stem[path.stem].append(path)
        for group in groups if name != lead else ():
            wanted = group[lead]
            found = paths if len(paths) == 1 else by_stem[wanted.stem]
            found = [path for path in found if path.name == wanted.name] or found
            if len(found) != 1:
                raise ArgumentError(
                    f'{wanted}: input "{name}" needs one picture called {wanted.stem} to go with it, '
                    f"and has {len(found)}"
                )
            group[name] = found[0]
    return groups


def _distinct_stems(paths: Sequence[Path]) -> list[str]:
    """a.png and a.jpg keep their suffixes, and namesakes from two folders are numbered. Case is ignored, as
    some file systems do."""
    uses = Counter(path.stem.casefold() for path in paths)
    stems = [path.stem if uses[path.stem.casefold()] == 1 else path.name for path in paths]
    taken, numbers = set(), defaultdict[str, Iterator[int]](lambda: count(2))
    for position, stem in enumerate(stems):
        while stems[position].casefold() in taken:
            stems[position] = f"{stem}.{next(numbers[stem])}"
        taken.add(stems[position].casefold())
    return stems


def _existing(paths: Iterable[Path]) -> Iterator[tuple[Path, tuple[int, int]]]:
    """The files among these, each with what identifies it under any name."""
    for path in paths:
        try:
            status = Path(os.path.realpath(path)).stat()  # new/../a.png is a.png once new/ is made
        except OSError:
            continue
        yield path, (status.st_dev, status.st_ino)
