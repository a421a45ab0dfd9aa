"""Runs' rewards as pictures for the README and the manual."""

from collections.abc import Iterable
from itertools import accumulate

from benchmarks.runs import Run

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 640, 200, 36, 24, 164
COLOURS = ("#2f81f7", "#bf8700", "#2da44e", "#e5534b", "#a371f7", "#1b9aaa", "#db61a2")  # for light and dark pages
GREY = "#848d97"
LINE_HEIGHT = 14


def learning_curve(runs: dict[str, Run]) -> str:
    return _picture(runs, [list(accumulate(s / 60 for s in run.learning_seconds)) for run in runs.values()], "minutes")


def reward_by_step(runs: dict[str, Run]) -> str:
    return _picture(runs, [[step["step"] for step in run.steps] for run in runs.values()], "steps")


def _picture(runs: dict[str, Run], times: list[list[float]], unit: str) -> str:
    """`times` has the end of each run's steps, in `unit`."""
    last = max(map(max, times))

    def x(time: float) -> float:
        return round(LEFT + time / last * (WIDTH - LEFT - 60), 1)

    def y(reward: float) -> float:
        return round(BOTTOM - reward * (BOTTOM - TOP), 1)

    parts = [f'<text x="{LEFT}" y="14">Reward at each step of the addition job</text>']
    for reward in (0, 0.5, 1):
        parts.append(f'<path d="M{LEFT} {y(reward)}H{x(last)}" stroke="{GREY}" opacity=".35"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(reward) + 4}" text-anchor="end">{reward}</text>')
    for time in range(0, int(last) + 1, int(last // 8) + 1):
        parts.append(f'<text x="{x(time)}" y="{BOTTOM + 16}" text-anchor="middle">{time}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{HEIGHT - 4}" text-anchor="middle">{unit} of training</text>')
    curves = [
        [(x(end), y(step["reward"])) for end, step in zip(ends, run.steps, strict=True)]
        for ends, run in zip(times, runs.values(), strict=True)
    ]
    labels = _spread(points[-1] for points in curves)
    for name, points, (across, up), colour in zip(runs, curves, labels, COLOURS, strict=False):
        line = " ".join("{},{}".format(*point) for point in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{across + 6}" y="{up + 4}" fill="{colour}">{name}</text>')
    frame = f'width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="12" fill="{GREY}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _spread(ends: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Moves each label down until it does not cover the one above it."""
    places, lowest = {}, dict[float, float]()
    for index, (across, up) in sorted(enumerate(ends), key=lambda item: item[1]):
        lowest[across] = max(up, lowest.get(across, 0) + LINE_HEIGHT)
        places[index] = across, lowest[across]
    return [places[index] for index in sorted(places)]
