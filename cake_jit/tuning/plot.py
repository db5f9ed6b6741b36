"""Bandwidth against size, as SVG."""

import math
import textwrap
from collections.abc import Collection, Sequence
from html import escape

from cake_jit.tuning.ledger import OURS, Standing

WIDTH, HEIGHT = 520, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 504, 56, 272
_TITLE_CHARACTERS, _LINE_HEIGHT = 56, 15
_OUR_COLOUR, _FLOOR_COLOUR = "#0b62c4", "#6b7280"
_PEER_COLOURS = ["#c2410c", "#15803d", "#9333ea", "#a16207"]


def plot(title: str, standings: Sequence[Standing]) -> str:
    """One operation on one machine, in order of size. The image needs no style sheet."""
    series = _series(standings)
    sizes = [math.log2(max(1, each.record.size)) for each in standings]
    low, high = math.floor(min(sizes) - 0.3), math.ceil(max(sizes) + 0.3)
    fastest = max(speed for points in series.values() for _, speed, _ in points)
    step = _tick_step(fastest)
    ticks = math.ceil(fastest / step) or 1

    def x(exponent: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (exponent - low) / (high - low), 1)

    def y(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * speed / (ticks * step), 1)

    lines = textwrap.wrap(title, _TITLE_CHARACTERS) or [""]
    top = -_LINE_HEIGHT * (len(lines) - 1)  # a long title grows upwards
    parts = [f'<rect y="{top}" width="{WIDTH}" height="{HEIGHT - top}" fill="#fff"/>']
    parts += [
        f'<text x="{_LEFT}" y="{top + 20 + _LINE_HEIGHT * i}" font-weight="bold">'
        f"{escape(words)}</text>"
        for i, words in enumerate(lines)
    ]
    for speed in (tick * step for tick in range(ticks + 1)):
        parts.append(f'<path d="M{_LEFT} {y(speed)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(_label(_LEFT - 6, y(speed) + 4, f"{speed:g}", "end"))
    for exponent in range(low, high + 1, max(1, (high - low + 7) // 8)):
        parts.append(_label(x(exponent), _BOTTOM + 18, f"2^{exponent}", "middle"))
    parts.append(_label((_LEFT + _RIGHT) / 2, HEIGHT - 10, "size", "middle"))
    parts.append(_label(_LEFT - 6, _TOP - 15, "GB/s", "end"))

    legend = _LEFT + 10
    for name, colour in _colours(series).items():
        points = [
            (x(math.log2(max(1, size))), y(speed), text) for size, speed, text in series[name]
        ]
        stroke = f'stroke="{colour}" stroke-width="2"'
        if name == "floor":
            stroke += ' stroke-dasharray="5 4"'
        line = " ".join(f"{px},{py}" for px, py, _ in points)
        parts.append(f'<polyline points="{line}" fill="none" {stroke}/>')
        parts += [
            f'<circle cx="{px}" cy="{py}" r="3" fill="{colour}">'
            f"<title>{escape(text)}</title></circle>"
            for px, py, text in points
        ]
        parts.append(
            f'<path d="M{legend} 37h16" {stroke}/>{_label(legend + 20, 41, name, "start")}'
        )
        legend += 34 + 7 * len(name)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 {top} {WIDTH} {HEIGHT - top}" '
        f'width="{WIDTH}" role="img" aria-label="{escape(title)}" font-family="sans-serif" '
        'font-size="12" fill="#111827">\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _series(standings: Sequence[Standing]) -> dict[str, list[tuple[int, float, str]]]:
    series: dict[str, list[tuple[int, float, str]]] = {"floor": []}
    for standing in standings:
        ours = standing.of(OURS) or standing.record
        times = {each.implementation: each.microseconds for each in standing.entrants}
        if ours.floor_microseconds:
            times["floor"] = ours.floor_microseconds
        for name, microseconds in times.items():
            text = f"{name}, {ours.workload}: {microseconds:.2f} \N{MICRO SIGN}s"
            speed = (ours.bytes or 0) / microseconds / 1000
            series.setdefault(name, []).append((ours.size, speed, text))
    return series


def _colours(names: Collection[str]) -> dict[str, str]:
    """In the order of drawing, ours on top."""
    peers = sorted(set(names) - {"floor", OURS})
    colours = {name: _PEER_COLOURS[i % len(_PEER_COLOURS)] for i, name in enumerate(peers)}
    return {"floor": _FLOOR_COLOUR, **colours, **({OURS: _OUR_COLOUR} if OURS in names else {})}


def _tick_step(top: float) -> float:
    unit = 10.0 ** math.floor(math.log10(max(top, 1e-9) / 7))
    return next(unit * factor for factor in (1, 2, 5, 10, 20) if top <= 7 * unit * factor)


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
