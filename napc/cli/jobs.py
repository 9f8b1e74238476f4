"""Which pictures `napc run` reads together, and where their results go. No result lands on another file
of the same call, or on a file from elsewhere."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

from napc.cli.folders import Extent, extent_of, names_a_picture, pictures_in
from napc.cli.options import split_name
from napc.images import has_pages, is_clip, is_video, written_by_napc
from napc_runtime import ArgumentError
from napc_runtime.arguments import Described, unknown
from napc_runtime.files import check_replaceable


class Result(NamedTuple):
    output: str
    frame: int  # counted from 0, as is the page
    page: int


class Job(NamedTuple):
    pictures: Mapping[str, Path]  # by the input that reads each
    extent: Extent
    results: Mapping[Result, Path]  # pages share a file if its format has pages
    plays: bool = False  # it reads or writes frames. A video or an animation is then the result of page 0 alone

    @property
    def place(self) -> str:
        """For messages."""
        return ", ".join(map(str, self.pictures.values()))


def plan_jobs(
    words: Sequence[str],
    inputs: Mapping[str, Described],
    outputs: Sequence[str],
    frames: int,
    out: str,
    suffix: str | None,
    overwrite: bool,
    number_pages: bool = False,
) -> list[Job]:
    """`frames` is how many steps of each output are written; `suffix` ends the names in a folder, by default .png or
    for a video .mp4. Unless `number_pages`, pages share a file where its format has pages or frames, and so do the
    steps of a still picture where it has frames."""
    named, place = _by_input(words, inputs), Path(out)
    files = {name: _expand(paths, place, is_video(Path(f"a{suffix}"))) for name, paths in named.items()}
    lead = max(files, key=lambda name: len(files[name]), default=None)
    groups = _group(files, lead) if lead else [{}]
    has_several = len(groups) > 1 or any(os.path.isdir(path) for paths in named.values() for path in paths)
    if _is_one_file(out, has_several):
        folder, stems, suffix = place.parent, [place.stem], place.suffix
    else:
        folder, stems = place, _stems(files[lead]) if lead else ["result"]

    suffixes = [suffix or (".mp4" if any(map(is_video, group.values())) else ".png") for group in groups]
    # Numbered results need the exact count of a video's frames. Reading a file of no extent will say what is wrong.
    exact = suffix is not None and not number_pages and not is_clip(Path(f"a{suffix}"))
    known = {path: extent_of(path, exact) or Extent(1, 0, is_video(path)) for paths in files.values() for path in paths}
    drafts, endings = [], []
    for group, own_suffix in zip(groups, suffixes, strict=True):
        extents, first = [known[path] for path in group.values()], folder / f"{stems[0]}{own_suffix}"
        extent = max(extents, default=Extent(1, 0))._replace(moves=any(each.moves for each in extents))
        is_one_clip = is_video(first) or (is_clip(first) and (extent.moves or extent.pages > 1 or frames > 1))
        if is_one_clip and not number_pages:
            steps = frames if extent.moves or extent.pages > 1 else 1  # a still picture's steps are the clip's frames
            endings.append(_endings(outputs, steps, 1, own_suffix, is_paged=True))
        else:
            is_paged = has_pages(first) and not number_pages
            endings.append(_endings(outputs, frames, extent.pages, own_suffix, is_paged))
        drafts.append(Job(group, extent, {}, is_one_clip or extent.moves))
    jobs = [
        draft._replace(results={result: folder / f"{stem}{ending}" for result, ending in own.items()})
        for draft, stem, own in zip(drafts, _distinct(stems, endings), endings, strict=True)
    ]
    _check_results(jobs, known, overwrite)
    return jobs


def _is_one_file(out: str, has_several: bool) -> bool:
    """Otherwise `out` is a folder, as several pictures or a folder of them need."""
    if os.path.isdir(out) or out.endswith(os.sep):
        return False
    if Path(out).suffix and not has_several:
        return True
    if names_a_picture(Path(out)):
        raise ArgumentError(f"{out} names one file, but these inputs need a folder; pass -o DIR")
    if os.path.exists(out):
        raise ArgumentError(f"{out} is a file, but the results need a folder; pass another to -o")
    return False


def _check_results(jobs: Sequence[Job], inputs: Iterable[Path], overwrite: bool) -> None:
    read = {identity for _, identity in _existing(inputs)}
    for path, identity in _existing(dict.fromkeys(path for job in jobs for path in job.results.values())):
        if identity in read:
            raise ArgumentError(f"{path} is an input, and a result would overwrite it; pass another -o")
        check_replaceable(path, written_by_napc, overwrite)


def _endings(outputs: Sequence[str], frames: int, pages: int, suffix: str, is_paged: bool) -> dict[Result, str]:
    """What follows the stem in each result's name."""
    endings = {}
    for page, output, frame in product(range(pages), outputs, range(frames)):
        parts = [""]
        if pages > 1 and not is_paged:
            parts.append(str(page + 1).zfill(len(str(pages))))
        if len(outputs) > 1:
            parts.append(output)
        if frames > 1:
            parts.append(str(frame + 1).zfill(len(str(frames))))
        endings[Result(output, frame, page)] = "-".join(parts) + suffix
    return endings


def _by_input(words: Sequence[str], inputs: Mapping[str, Described]) -> dict[str, list[Path]]:
    """A random or optional input may go without, but some input has to bring the size."""
    fixed = [name for name, described in inputs.items() if not described["random"]]
    required = [name for name in fixed if not inputs[name]["optional"]]
    usual = required or fixed
    usage = " ".join(f"{name}=PICTURE" for name in usual) if len(usual) > 1 else "a picture or a folder"
    named: dict[str, list[Path]] = {name: [] for name in inputs}
    for word in words:
        name, path = split_name(word)
        if name:
            if name not in named:
                raise ArgumentError(f"{word}: {unknown('input', name, inputs)}")
            if not path:
                raise ArgumentError(f"{word}: the picture is missing after the equals sign")
            named[name].append(Path(path))
        elif not usual:
            raise ArgumentError(f"{word}: the network has no input; pass no picture")
        elif len(usual) > 1:
            raise ArgumentError(f"{word}: the network has {len(usual)} inputs, so name each: {usage}")
        else:
            named[usual[0]].append(Path(word))
    for name in required if words else usual:
        if not named[name]:
            raise ArgumentError(f'input "{name}" has no picture; pass {usage}')
    return {name: paths for name, paths in named.items() if paths}


def _expand(paths: Iterable[Path], results: Path, prefer_videos: bool) -> list[Path]:
    """Each folder gives way to its pictures."""
    files = []
    for path in paths:
        files += pictures_in(path, results, prefer_videos) if os.path.isdir(path) else [path]
    return list(dict.fromkeys(files))


def _group(files: Mapping[str, list[Path]], lead: str) -> list[dict[str, Path]]:
    """One group for each of the lead's pictures. Another input brings its only picture, or the namesake."""
    groups = [{lead: path} for path in files[lead]]
    for name, paths in files.items():
        if name == lead:
            continue
        by_stem = defaultdict(list)
        for path in paths:
            by_stem[path.stem].append(path)
        for group in groups:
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


def _stems(paths: Sequence[Path]) -> list[str]:
    """a.png and a.jpg keep their suffixes. Case is ignored here and below, as some file systems do."""
    uses = Counter(path.stem.casefold() for path in paths)
    return [path.stem if uses[path.stem.casefold()] == 1 else path.name for path in paths]


def _distinct(stems: Sequence[str], endings: Sequence[Mapping[Result, str]]) -> list[str]:
    """Numbers a stem whose names are taken: by a namesake from another folder, or the pages of a.tif by a-1.png."""
    distinct, taken, numbers = list(stems), set[str](), defaultdict[str, Iterator[int]](lambda: count(2))
    for n in sorted(range(len(stems)), key=lambda n: len(endings[n])):
        while taken & (names := {f"{distinct[n]}{ending}".casefold() for ending in endings[n].values()}):
            distinct[n] = f"{stems[n]}.{next(numbers[stems[n]])}"
        taken |= names
    return distinct


def _existing(paths: Iterable[Path]) -> Iterator[tuple[Path, tuple[int, int]]]:
    """The files among these, each with what identifies it under any name."""
    for path in paths:
        try:
            status = Path(os.path.realpath(path)).stat()  # new/../a.png is a.png once new/ is made
        except OSError:
            continue
        yield path, (status.st_dev, status.st_ino)
