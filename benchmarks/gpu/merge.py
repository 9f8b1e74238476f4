"""Writes what the archives of several calls hold into docs/gpu.md: python -m benchmarks.gpu.merge"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from benchmarks.gpu.report import RESULTS, Call, Outcome, report
from benchmarks.pages import DOCS, publish

PAGE = DOCS / "gpu.md"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.merge", description=__doc__.partition(":")[0] + ".")
    parser.add_argument("archives", nargs="+", type=Path, metavar="ARCHIVE")
    calls = []
    for path in parser.parse_args(arguments).archives:
        try:
            calls.append(read(path))
        except (OSError, BadZipFile, KeyError) as error:
            parser.error(f"{path} is no archive of python -m benchmarks.gpu: {error}")
    print(text := report(calls))
    if any(call.rehearsal for call in calls):
        print(f"{PAGE} is left as it is, since a rehearsal is among the calls.")
    else:
        publish(PAGE, "gpu", text.strip())
        print(f"{PAGE} now shows it.")
    return 0


def read(path: Path) -> Call:
    with ZipFile(path) as archive:
        call = Call(**json.loads(archive.read(RESULTS)))
    return call._replace(outcomes={part: Outcome(*outcome) for part, outcome in call.outcomes.items()})


if __name__ == "__main__":
    sys.exit(main())
