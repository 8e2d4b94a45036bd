"""The demo's sample prompts and answers."""

from types import MappingProxyType

from counterfoil.wire.jsontext import JsonObject

QUESTIONS = MappingProxyType(
    {
        "Where is order 1042?": "It left the warehouse on Tuesday, and should arrive tomorrow.",
        "Can I change my delivery address?": "Yes, until the order is packed. Open it, and choose Change address.",
        "Sum up this ticket: the export button does nothing in Safari.": "Export fails in Safari, with no error shown.",
        "Is this review positive? 'Sturdy, and quieter than I expected.'": "Yes.",
        "Write a commit message for: rename fetch_all to fetch_page.": "Rename fetch_all, which fetches one page",
    }
)
FAILURES = MappingProxyType(
    {
        "Sum up every ticket of this year.": (400, "This sample prompt is too long for the model."),
        "Translate the catalogue into French.": (503, "A sample overload."),
    }
)
SEARCHES = MappingProxyType(
    {
        "Is the post running on Monday?": ("postal holidays", "There is no delivery on Monday, a public holiday."),
        "How heavy may a small parcel be?": ("small parcel weight limit", "A small parcel may weigh up to 2 kg."),
    }
)
HANDBOOK = "You work for a small online shop. Answer briefly, and say so when you do not know. " * 40
TASK = "The test of `total` in cart.py fails. Find out why, and fix it."
SIDE_TASK = "Who else calls `total`?"
SIDE_ANSWER = "Only checkout.py, which expects whole cents."
LOOKUP: JsonObject = {"name": "search_docs", "arguments": {"query": "rounding of prices"}}
LOOKED_UP = "Prices are rounded to the nearest cent, once, after adding up."
SHELL: JsonObject = {
    "type": "function",
    "function": {"name": "shell", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}},
}

# An agent's steps by its model: what it thinks, what it runs, and what that prints. The two runs diverge at the third.
_LOOKING = (
    ("The failure should say where to look.", "pytest -q", "FAILED test_cart.py::test_total - assert 1999 == 2000"),
    (
        "It is one cent short, which suggests rounding.",
        "cat cart.py",
        "def total(items):\n    return int(sum(items) * 100)",
    ),
)
_FIXING = (
    ("int() cuts 1999.99 down. It has to round.", "sed -i 's/int(/round(/' cart.py", ""),
    ("Now the test again.", "pytest -q", "3 passed in 0.02s"),
)
_GUESSING = (
    ("Adding the missing cent may do.", "sed -i 's/100)/100) + 1/' cart.py", ""),
    ("Now the test again.", "pytest -q", "FAILED test_cart.py::test_empty - assert 1 == 0"),
    ("That broke another test, so I will undo it.", "git checkout cart.py", "Updated 1 path from the index"),
)
STEPS = MappingProxyType({"sample-large": _LOOKING + _FIXING, "sample-small": _LOOKING + _GUESSING + _FIXING})
SUMMARY = "`total` cut the fraction off instead of rounding it. It now rounds, and all three tests pass."
