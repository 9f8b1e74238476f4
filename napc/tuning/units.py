"""Figures as people read them, to three digits."""


def _scaled(value: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{value:.3g} {units[power]}".rstrip() if value < 999.5 else f"{value:,.0f} {units[power]}"


def bytes_text(size: float) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def count_text(count: float) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T"))


def seconds_text(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))
