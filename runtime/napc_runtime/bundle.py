"""A bundle: the manifest of a compiled network, and the source and tables of each of its plans."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napc_runtime.errors import BundleError

FORMAT = 2
MANIFEST, TABLES, WEIGHTS = "manifest.json", "tables.npz", "weights.safetensors"
PREBUILT, POOL = "prebuilt", "pool"  # the folder of built code; the key of the thread pool among the `source_key`s

Prebuilt = Mapping[str, Mapping[str, bytes]]  # by processor or card, then by `source_key`


class Code(NamedTuple):
    plan: Mapping[str, Any]  # what the manifest says of it beyond its guard
    files: Mapping[str, str]  # the parts of its source, in order, by their paths in the bundle; plans may share one
    tables: Mapping[str, NDArray[Any]]

    @property
    def source(self) -> str:
        return "\n".join(self.files.values())


class Bundle(NamedTuple):
    manifest: Mapping[str, Any]
    code: Callable[[str, str], Code]  # of a target's plan
    start: Mapping[str, NDArray[Any]]  # the parameters before training
    weights: Path | None = None
    binaries: Mapping[str, bytes] = {}  # the prebuilt files, by their paths

    @property
    def prebuilt(self) -> Prebuilt:
        listed = self.manifest.get("prebuilt", {})
        return {name: {key: self.binaries[path] for key, path in paths.items()} for name, paths in listed.items()}


def source_file(target: str, plan: str) -> str:
    return f"{target}/{plan}.{'cu' if target == 'cuda' else 'c'}"


def checksum(content: bytes | Mapping[str, Any]) -> str:
    """Of a file, whatever became of its line ends; or of a manifest, however it is indented."""
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def file_checksum(name: str, content: bytes) -> str:
    """Built code has no lines, so every byte of it counts."""
    return hashlib.sha256(content).hexdigest() if name.startswith(f"{PREBUILT}/") else checksum(content)


def source_key(source: str) -> str:
    return checksum(source.encode())


def migrate(manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest of an earlier format with the keys of today's. Its `format` stays, as its kernels do."""
    if manifest["format"] > 1:
        return manifest
    # Format 1 has no state in `run` and `gradient`, and a third entry point for one step of a stream.
    stateless = "not (return_state or states_given)"
    streaming = f"return_state and steps == 1 and states_given in (0, {len(manifest['states'])})"
    renamed = [["moving", "has_sequence_input"], ["resumed", "states_given > 0"]]
    plans = [
        {
            **plan,
            "entry": "run" if plan["entry"] == "step" else plan["entry"],
            "kind": plan["name"].split("_")[1],
            "guard": f"({streaming if plan['entry'] == 'step' else stateless}) and ({plan['guard']})",
            "derived": renamed + plan["derived"],
        }
        for plan in manifest["plans"]
    ]
    inputs = [{**entry, "optional": False, "random": None} for entry in manifest["inputs"]]
    serial = all(plan["entry"] != "gradient" for plan in plans)
    return {**manifest, "seed": 0, "seed_per_step": 0, "spec": None, "serial": serial, "inputs": inputs, "plans": plans}


def read_bundle(folder: Path) -> Bundle:
    """Reads it whole, so that the folder may change or go afterwards."""
    fix = "compile the spec again"
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (found := manifest["format"]) > FORMAT:
            raise BundleError(f"{folder} has bundle format {found}, and this napc reads up to {FORMAT}; upgrade napc")
        if manifest.pop("checksum") != checksum(manifest):
            raise BundleError(f"{folder / MANIFEST} is damaged: its checksum does not match; {fix}")
        manifest = migrate(manifest)
        files = {name: (folder / name).read_bytes() for name in manifest["files"]}
    except BundleError:
        raise
    except OSError as error:
        raise BundleError(f"{folder} is not a whole bundle: {error.filename}: {error.strerror}; {fix}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BundleError(f"{folder / MANIFEST} is damaged ({error!r}); {fix}") from None
    for name, content in files.items():
        if file_checksum(name, content) != manifest["files"][name]:
            raise BundleError(f"{folder / name} is damaged: its checksum does not match; {fix}")
    weights = folder / WEIGHTS
    if manifest["trained"] and not weights.exists():
        raise BundleError(f"{folder} is not a whole bundle: {weights} is missing; {fix}")
    binaries = {name: files.pop(name) for name in list(files) if name.startswith(f"{PREBUILT}/")}
    stored = _Stored(manifest["plans"], files)
    return Bundle(manifest, stored.code, stored.tables("start/"), weights if weights.exists() else None, binaries)


class _Stored(NamedTuple):
    """Unlike a closure, it can be pickled."""

    plans: list[Mapping[str, Any]]
    files: Mapping[str, bytes]

    def tables(self, prefix: str) -> dict[str, NDArray[Any]]:
        with np.load(io.BytesIO(self.files[TABLES])) as stored:
            return {key.removeprefix(prefix): stored[key] for key in stored.files if key.startswith(prefix)}

    def code(self, target: str, name: str) -> Code:
        (plan,) = (p for p in self.plans if (p["target"], p["name"]) == (target, name))
        paths = plan.get("sources", [source_file(target, name)])
        return Code(plan, {path: self.files[path].decode() for path in paths}, self.tables(f"{target}/{name}/"))
