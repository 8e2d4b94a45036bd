"""What every pattern keeps true, read from its parse tree."""

import re
from random import Random
from re import _parser

import pytest
from counterfoil_sdk.rules.pattern import CONTEXT, Text
from counterfoil_sdk.rules.ruleset import answer_families, prompt_families

FAMILIES = dict.fromkeys((prompt_families("hipaa") | answer_families("hipaa")).values())
PATTERNS = [pattern for family in FAMILIES for pattern in family.patterns]
CHARACTERS = [chr(code) for code in range(32, 127)]
CATEGORIES = {"CATEGORY_WORD": r"\w", "CATEGORY_SPACE": r"\s", "CATEGORY_NOT_SPACE": r"\S"}


def is_linear(nodes, last=True, backtracking=False):
    """Whether an attempt at one position costs no more than a constant, plus the text that it consumes for good.

    Every repeat is bounded, and none that can give back lies inside another. The one exception is an endless possessive
    run of single characters after which nothing can fail.
    """
    nodes = list(nodes)
    for index, (code, value) in enumerate(nodes):
        is_last = last and all(cannot_fail(node) for node in nodes[index + 1 :])
        if code.name.endswith("_REPEAT"):
            least, most, body = value
            gives_back = code.name != "POSSESSIVE_REPEAT" and most > max(least, 1)
            if most == _parser.MAXREPEAT:
                good = is_last and not gives_back and least == 0 and body.getwidth() == (1, 1)
            else:
                good = most <= (256 if gives_back else 1024) and not (gives_back and backtracking)
                good = good and is_linear(body, is_last and most == 1, backtracking or gives_back)
        elif code.name == "BRANCH":
            good = all(is_linear(branch, is_last, backtracking) for branch in value[1])
        elif code.name == "SUBPATTERN":
            good = is_linear(value[-1], is_last, backtracking)
        elif code.name == "ATOMIC_GROUP":
            good = is_linear(value, last=False)
        elif code.name in ("ASSERT", "ASSERT_NOT"):
            good = is_linear(value[1], last=False)
        else:
            good = code.name in ("LITERAL", "NOT_LITERAL", "IN", "ANY", "AT", "GROUPREF")
        if not good:
            return False
    return True


def cannot_fail(node):
    code, value = node
    return code.name.endswith("_REPEAT") and value[0] == 0


def example(nodes, random):
    """A text that probably matches: assertions are not heeded."""
    text = ""
    for code, value in nodes:
        if code.name == "LITERAL":
            text += chr(value)
        elif code.name == "IN":
            text += random.choice(members(value))
        elif code.name == "BRANCH":
            text += example(random.choice(value[1]), random)
        elif code.name in ("SUBPATTERN", "ATOMIC_GROUP"):
            text += example(value[-1] if code.name == "SUBPATTERN" else value, random)
        elif code.name.endswith("_REPEAT"):
            least, most, body = value
            text += "".join(example(body, random) for _ in range(random.randint(least, min(most, least + 3))))
    return text


def members(items):
    inside = set()
    for code, value in items:
        if code.name == "LITERAL":
            inside.add(chr(value))
        elif code.name == "RANGE":
            inside.update(map(chr, range(value[0], min(value[1], 126) + 1)))
        elif code.name == "CATEGORY":
            inside.update(re.findall(CATEGORIES[value.name], "".join(CHARACTERS)))
    return sorted(set(CHARACTERS) - inside if items[0][0].name == "NEGATE" else inside)


def test_no_pattern_can_take_more_than_linear_time():
    regexes = [regex for pattern in PATTERNS for regex in (pattern.regex, pattern.after, pattern.not_after)]
    assert len(PATTERNS) > 60
    assert [regex for regex in regexes if not is_linear(_parser.parse(regex))] == []


@pytest.mark.parametrize(
    "regex", [r"(a+)+b", r"\w+@", r"\w*+@", r"a.*b", r"(?=\w*+)a", r"(?:a{1,9}){1,9}b", r"(?:a\w*+)?b", r"a\w*+\b"]
)
def test_the_check_refuses_a_regex_that_could_be_slow(regex):
    assert not is_linear(_parser.parse(regex))


def test_no_group_is_repeated_possessively():
    # Python before 3.11.5 matches those wrongly. An atomic group does the same job.
    assert [each.regex for each in PATTERNS if re.search(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+", each.regex)] == []


def test_whatever_a_pattern_matches_holds_one_of_its_clues():
    random = Random(7)
    for family in FAMILIES:
        for pattern in family.patterns:
            tree, regex, matched = _parser.parse(pattern.regex), re.compile(pattern.regex, re.ASCII), 0
            for _ in range(60):
                # An address looks behind for its name.
                lead = "a" if pattern.rule == "email" else " "
                text = Text(f"{lead}{example(tree, random)} ")
                if regex.search(text[pattern.view]):
                    matched += 1
                    assert pattern in family._candidates(text), text["plain"]
            assert matched or pattern.rule == "tautology", pattern.regex


def test_a_number_with_its_label_fits_in_the_stretch_that_is_searched():
    for pattern in PATTERNS:
        if pattern.reach and pattern.view != "letters":
            assert _parser.parse(pattern.regex).getwidth()[1] + 8 <= pattern.reach, pattern.regex
            assert _parser.parse(pattern.after).getwidth()[1] <= CONTEXT
