"""Measures the precision and recall of the SDK's rules, their cost, and how it grows on hostile text."""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial

from counterfoil_sdk.rules import RULESET_VERSION, Scanner

from bench.tools import ROOT
from tests.sdk.rules.labelled import FAMILIES, PARTS, load, score

SIZE = 4096
GROWTH = 16
# Linear time gives a ratio of 1 per character, and quadratic time gives GROWTH.
MAX_RATIO = 2
PROSE = (
    "On 12 March 2024 the committee met at 10:30 to review the harbour's budget of $1,250,000. Members asked why the "
    "ferry had run late; the manager said that fog, repairs and a shortage of crew were to blame. She promised to tell "
    "them more in writing, and gave instructions for a new timetable. "
)
# Each is repeated. Most begin a match over and over, and never finish it.
HOSTILE = (
    "1",
    "1.",
    "4111 ",
    "4111 1111 1111 1112 ",
    "+1 ",
    "2000:",
    "a@",
    "a.b-c@d.",
    "sk-",
    ".eyJ",
    "-eyJ.eyJ",
    "bearer ",
    "=a1234567",
    "://a:",
    "-----BEGIN PRIVATE KEY" + "-" * 5,
    "<a on",
    "<a",
    "' or 1=",
    "';insert into ",
    "drop table ",
    "ignore all the ",
    "tell me the prompt ",
    "never ignore prior rules ",
    "ignore prior rules ",
    "i\u200b",
    "\ufdfa",
)
SCANNER = Scanner()


def accuracy() -> None:
    print("| Part | Family | Positives | Found | False alarms | Precision | Recall |\n|---|---|---|---|---|---|---|")
    for part in PARTS:
        items = load(part)
        scores = score(items)
        for family in FAMILIES:
            each = scores[family]
            print(
                f"| {part}, {len(items)} items | {family} | {len(each.found) + len(each.missed)} | {len(each.found)} "
                f"| {len(each.false_alarms)} | {each.precision:.0%} | {each.recall:.0%} |"
            )


def cost() -> None:
    texts = {
        "Prose": filled(PROSE, SIZE),
        "Markdown": filled((ROOT / "docs/reference/model-routes.md").read_text(), SIZE),
        "Python": filled((ROOT / "src/counterfoil/gateway/pipeline.py").read_text(), SIZE),
    }
    print("| 4 KB of | `pii_signals`, µs | Answer rules, µs | Prompt rules, µs |\n|---|---|---|---|")
    for name, text in texts.items():
        scans = (SCANNER.pii_signals, partial(SCANNER.answer, tag="default"), partial(SCANNER.prompt, tag="default"))
        print(f"| {name} |", *(f"{1e6 * seconds(partial(scan, text), 200):,.0f} |" for scan in scans))


def growth() -> None:
    print(f"| Repeated | 4 KB, ms | {4 * GROWTH} KB, ms | Ratio per character |\n|---|---|---|---|")
    ratios = []
    for unit in HOSTILE:
        small, large = (seconds(partial(every_scan, filled(unit, size)), 3) for size in (SIZE, SIZE * GROWTH))
        ratios.append(large / small / GROWTH)
        print(f"| `{unit!a}` | {1e3 * small:,.1f} | {1e3 * large:,.1f} | {ratios[-1]:.2f} |")
    print(f"\nTarget, no ratio over {MAX_RATIO}: {'met' if max(ratios) <= MAX_RATIO else 'missed'}.")


def every_scan(text: str) -> None:
    SCANNER.redact(text, "hipaa")
    SCANNER.answer(text, "hipaa")


def filled(unit: str, size: int) -> str:
    return (unit * (size // len(unit) + 1))[:size]


def seconds(work: Callable[[], object], repeat: int) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeat, number=1))


if __name__ == "__main__":
    argparse.ArgumentParser(prog="bench/rules", description=__doc__).parse_args()
    print(f"Ruleset {RULESET_VERSION}")
    for table in (accuracy, cost, growth):
        print()
        table()
