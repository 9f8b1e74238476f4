"""Checks and times napc on a machine with a GPU and no network. docs/gpu.md has the steps.

The machine may lack napc's dependencies until the command has unpacked its wheels. So only `speed`, `jobs` and
`profiled`, which it starts as processes of their own, import more than the standard library.
"""
