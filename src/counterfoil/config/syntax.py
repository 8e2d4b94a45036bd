"""Reads TOML, and guesses the fix for a line that is none."""

import re
import tomllib
from typing import Any

from counterfoil.errors import ConfigError

# The first that fits the line counts.
_FIXES = (
    (r"[\u00a0\u200b]", "The line holds an invisible character. Type it again"),
    (r"^\s*```", "Take out the Markdown fence"),
    (r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\s*$", "Write true or false, in lower case"),
    (r"=\s*(\$?\d+,\d|\$|\.\d)", "Write a number like 0.15, with no comma or currency sign"),
    (r"^\s*\w+\s*:", "Write = between a key and its value"),
    (r"", 'Text needs straight quotes, as does a name like [models."gpt-*"]'),
)


def parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        if re.search("twice|overwrite", str(error)):
            fix = "A table or a key may stand only once"
        else:
            fix = next(fix for pattern, fix in _FIXES if re.search(pattern, line))
        key = re.match(r"\s*([a-z_\d]{1,40})\s*[=:]", line)
        raise ConfigError(f"{f'{key[1]}: ' if key else ''}is not valid TOML: {error}. {fix}") from None
