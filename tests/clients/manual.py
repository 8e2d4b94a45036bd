"""The examples of docs/how-to/clients.md, so that the tests run what users are told to write."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/how-to/clients.md"


def example(heading):
    """The first code block under a heading."""
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[1]


def exports(heading, key):
    """The variables that a shell example sets."""
    return dict(re.findall(r"export (\w+)=(\S+)", example(heading).replace("$COUNTERFOIL_KEY", key)))
