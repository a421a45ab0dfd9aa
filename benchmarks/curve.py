"""Runs' rewards against the time spent, as a picture for the README."""

from itertools import accumulate

from benchmarks.runs import Run

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 640, 200, 36, 24, 164
COLOURS = ("#2f81f7", "#bf8700")  # legible on light and dark pages
GREY = "#848d97"


def learning_curve(runs: dict[str, Run]) -> str:
    minutes = max(sum(run.learning_seconds) for run in runs.values()) / 60

    def x(minute: float) -> float:
        return round(LEFT + minute / minutes * (WIDTH - LEFT - 60), 1)

    def y(reward: float) -> float:
        return round(BOTTOM - reward * (BOTTOM - TOP), 1)

    parts = [f'<text x="{LEFT}" y="14">Reward at each step of the addition job</text>']
    for reward in (0, 0.5, 1):
        parts.append(f'<path d="M{LEFT} {y(reward)}H{x(minutes)}" stroke="{GREY}" opacity=".35"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(reward) + 4}" text-anchor="end">{reward}</text>')
    for minute in range(0, int(minutes) + 1, int(minutes // 8) + 1):
        parts.append(f'<text x="{x(minute)}" y="{BOTTOM + 16}" text-anchor="middle">{minute}</text>')
    parts.append(f'<text x="{x(minutes / 2)}" y="{HEIGHT - 4}" text-anchor="middle">minutes of training</text>')
    for (name, run), colour in zip(runs.items(), COLOURS, strict=True):
        ends = accumulate(seconds / 60 for seconds in run.learning_seconds)
        points = [(x(end), y(step["reward"])) for end, step in zip(ends, run.steps, strict=True)]
        line = " ".join(f"{across},{up}" for across, up in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{points[-1][0] + 6}" y="{points[-1][1] + 4}" fill="{colour}">{name}</text>')
    frame = f'width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="12" fill="{GREY}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
