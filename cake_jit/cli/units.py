"""Durations and sizes as people type and read them."""

import argparse
import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?)\s*"
_DURATION = re.compile(_NUMBER + r"(s|sec|second|m|min|minute|h|hour|d|day|w|week)s?")
_SIZE = re.compile(_NUMBER + r"(?:([kmgt])(ib|i|b|)|b|)")


def parse_duration(text: str) -> float:
    if match := _DURATION.fullmatch(text.strip().lower()):
        return float(match[1]) * _SECONDS[match[2][0]]
    raise argparse.ArgumentTypeError(f"must be like 30d, 12h, 45m or 10s, got {text!r}")


def parse_size(text: str) -> int:
    """`1G` and `1GiB` are binary, as in `du`; `1GB` is decimal."""
    if match := _SIZE.fullmatch(text.strip().lower()):
        base = 1000 if match[3] == "b" else 1024
        return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
    raise argparse.ArgumentTypeError(f"must be like 500M or 2G, got {text!r}")


def format_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit]), "s")
    return f"{max(0, seconds) // _SECONDS[unit]:.0f}{unit}"


def format_size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
