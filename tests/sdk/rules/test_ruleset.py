import re
from pathlib import Path

import pytest
from counterfoil_sdk.rules import RULESET_VERSION, ruleset_hash
from counterfoil_sdk.rules.ruleset import answer_families, prompt_families

from tests.sdk.rules.labelled import load, score

# Records name these for good. Add a line for a changed rule, and never edit one.
PUBLISHED = {"counterfoil-2026.12.1": "66094517599d5ddf77dc4349b5db1ae3b8cff8785463c5bb319c69461a0efb02"}


def test_a_changed_rule_needs_a_new_version():
    assert ruleset_hash() == PUBLISHED[RULESET_VERSION]


@pytest.mark.parametrize(("part", "precision", "recall"), [("tuning", 0.95, 0.85), ("held-out", 0.8, 0.55)])
def test_every_family_keeps_its_precision_and_recall(part, precision, recall):
    for family, each in score(load(part)).items():
        assert each.precision >= precision, (family, each.false_alarms)
        assert each.recall >= recall, (family, each.missed)


def test_the_manual_names_every_rule():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs/reference/sdk-rules.md").read_text()))
    families = prompt_families("hipaa") | answer_families("hipaa")
    assert {pattern.rule for family in families.values() for pattern in family.patterns} <= named
