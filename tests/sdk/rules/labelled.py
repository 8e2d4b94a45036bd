"""The model-labelled set, and how the rules score on it.

In its files, a line such as `== secret url` labels the items below it, one item a line. `⏎` is a line break. Secrets
are made up as the file is read: `«a40»` is 40 letters and digits, `«U16»` capitals, `«h32»` hex, `«d8»` digits, and
`«»` nothing. `«u200b»` is that code point.
"""

import re
import string
from dataclasses import dataclass
from pathlib import Path
from random import Random

from counterfoil_sdk.rules import Scanner

FAMILIES = ("secret", "pii", "injection", "markup", "sql", "url")
PARTS = ("tuning", "held-out")
ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "U": string.ascii_uppercase + "234567",
    "h": "0123456789abcdef",
    "d": string.digits,
}


@dataclass(frozen=True)
class Item:
    text: str
    families: frozenset


@dataclass(frozen=True)
class Score:
    found: list
    missed: list
    false_alarms: list

    @property
    def precision(self):
        return len(self.found) / (len(self.found) + len(self.false_alarms))

    @property
    def recall(self):
        return len(self.found) / (len(self.found) + len(self.missed))


def assemble(template):
    random = Random(template)

    def fill(match):
        kind, size = match[1][:1], match[1][1:]
        if kind == "u":
            return chr(int(size, 16))
        return kind and "".join(random.choices(ALPHABETS[kind], k=int(size)))

    return re.sub("«(.*?)»", fill, template).replace("⏎", "\n")


def load(part):
    items = []
    for line in Path(__file__).with_name(f"{part}.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("== "):
            families = frozenset(line.split()[1:]) - {"none"}
        elif line:
            items.append(Item(assemble(line), families))
    return items


def families_in(text):
    rules = (Scanner().prompt(text, "gdpr") | Scanner().answer(text, "gdpr")).rules
    return {rule.removeprefix("response_").partition(".")[0] for rule in rules}


def score(items):
    """Every item counts for every family: as a negative, unless it has that label."""
    scores = {family: Score([], [], []) for family in FAMILIES}
    for item in items:
        flagged = families_in(item.text)
        for family in flagged & item.families:
            scores[family].found.append(item.text)
        for family in item.families - flagged:
            scores[family].missed.append(item.text)
        for family in flagged - item.families:
            scores[family].false_alarms.append(item.text)
    return scores
