"""Draws docs/top.svg: `gpuce top` on a real queue of small jobs, with stand-in cards. It takes about a minute.

python scripts/draw_top.py
"""

import asyncio
import sys
import tempfile
import time
from html import escape
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from gpuce.testing.driver import Driver, eventually  # noqa: E402
from tests.support.standin import Standin, build_library  # noqa: E402
from tests.support.watching import watching  # noqa: E402

COLUMNS, ROWS = 100, 26
CELL, LINE, MARGIN = 9, 20, 12
# Rules and bars are drawn as lines of these widths, since fonts leave gaps between such characters.
STROKES = {"─": 1, "━": 5}
FONTS = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"

TRAINER = """\
import math, pickle, random, time
random.seed(1)
def sample():
    x = [random.gauss(0, 1) for _ in range(20)]
    return x, sum(x[:8]) + random.gauss(0, 0.6) > 0
weights = [0.0] * 20
for epoch in range(1, 91):
    loss = right = 0
    for x, y in (sample() for _ in range(400)):
        p = 1 / (1 + math.exp(-sum(a * b for a, b in zip(weights, x))))
        weights = [w + 0.001 * (y - p) * a for w, a in zip(weights, x)]
        loss, right = loss - math.log(p if y else 1 - p), right + ((p > 0.5) == y)
    print(f"epoch {epoch:2}/90   loss {loss / 400:.4f}   accuracy {right / 400:.3f}", flush=True)
    if epoch % 10 == 0:
        pickle.dump(weights, open(f"checkpoint-{epoch}.pkl", "wb"))
        print(f"saved checkpoint-{epoch}.pkl", flush=True)
    time.sleep(1.5)
"""
TUNER = "import sys, time; time.sleep(0 if sys.argv[1:] == ['0.1', '3'] else 9); sys.exit(sys.argv[1:] == ['0.1', '3'])"


def fill(gpuce, standin):
    gpuce.write("finetune.py", TRAINER)
    gpuce.write("train.py", TUNER)
    gpuce.write("evaluate.py", "import time; time.sleep(3); raise SystemExit(1)")
    gpuce.write("prepare.py", "import time; time.sleep(4)")
    gpuce.finish(gpuce.submit("--gpus", 0, "--", sys.executable, "prepare.py"))
    gpuce.finish(gpuce.submit("--", sys.executable, "evaluate.py"))
    chosen = gpuce.submit("--gpus", 2, "--", sys.executable, "finetune.py")
    gpuce.reach(chosen, "running")
    sweep = "--param", "lr=0.1,0.03,0.01,0.003", "--param", "seed=1..10", "--max-running", 3
    first = gpuce.sweep(*sweep, "--", sys.executable, "train.py", "{lr}", "{seed}")[0]
    gpuce.write("plot.py", "")
    gpuce.submit("--gpus", 0, "--after-any", f"sweep:{first}", "--", sys.executable, "plot.py")
    eventually(lambda: gpuce.show(first + 18)["started_at"], timeout=300)
    time.sleep(2)
    loads = (98, 36900, 74), (97, 36700, 71), (88, 18200, 66), (93, 18200, 68), (76, 18100, 63)
    held = [card["index"] for card in gpuce.json("gpus") if card["jobs"]]
    for index, (load, memory, heat) in zip(held, loads, strict=False):
        standin.set(index, util=load, mem_used=memory, temp=heat)
    return chosen


async def look(gpuce, chosen):
    async with watching(gpuce.environ, size=(COLUMNS, ROWS)) as top:
        await top.choose(str(chosen))
        await top.sees("log", "accuracy")
        await top.sees("cards", "98%")
        await top.pilot.pause()
        return top.app.screen._compositor.render_strips()


def ink(style):
    return (style.color or style.bgcolor).get_truecolor().hex


def ground(style):
    return ink(style) if style.reverse else style.bgcolor.get_truecolor().hex


def svg(strips):
    paper = ground(next(iter(strips[1])).style)
    shapes, texts = [], []
    for row, strip in enumerate(strips):
        y, spans = row * LINE, []
        cells = [(letter, segment.style) for segment in strip for letter in segment.text]

        def runs(key, cells=cells):
            column = 0
            for value, group in groupby(cells, lambda cell: key(*cell)):
                text = "".join(letter for letter, _ in group)
                yield value, column * CELL, text
                column += len(text)

        for fill, x, text in runs(lambda _, style: ground(style)):
            if fill != paper:
                shapes.append(
                    f'<rect x="{x}" y="{y}" width="{len(text) * CELL}" height="{LINE}" fill="{fill}"/>'
                )
        pens = runs(lambda letter, style: (STROKES.get(letter), ink(style), style.bold))
        for (stroke, colour, bold), x, text in pens:
            if stroke:
                line = f"M{x} {y + LINE // 2}h{len(text) * CELL}"
                shapes.append(f'<path d="{line}" stroke="{colour}" stroke-width="{stroke}"/>')
            elif words := text.strip():
                place = f'x="{x + text.index(words) * CELL}" y="{y + 15}" textLength="{len(words) * CELL}"'
                weight = ' font-weight="bold"' * bool(bold)
                spans.append(
                    f'<text xml:space="preserve" {place} fill="{colour}"{weight}>{escape(words)}</text>'
                )
        texts.append("".join(spans))
    width, height = COLUMNS * CELL + 2 * MARGIN, ROWS * LINE + 2 * MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}">',
            "<title>gpuce top: the cards, the queue and the chosen job's log</title>",
            f'<rect width="{width}" height="{height}" rx="8" fill="{paper}"/>',
            f'<g transform="translate({MARGIN} {MARGIN})" font-family="{FONTS}" font-size="15">',
            *shapes,
            *filter(None, texts),
            "</g></svg>\n",
        ]
    )


def main():
    with tempfile.TemporaryDirectory(prefix="gpuce-picture-") as name:
        folder = Path(name)
        standin = Standin(build_library(folder), folder, count=6)
        gpuce = Driver(folder, standin.environ)
        try:
            strips = asyncio.run(look(gpuce, fill(gpuce, standin)))
        finally:
            gpuce.close()
    (ROOT / "docs/top.svg").write_text(svg(strips))


if __name__ == "__main__":
    main()
