"""What the price list does not say of a model: the most that it writes, and the most that an image is to it."""

import re
from functools import lru_cache

ASSUMED_OUTPUT = 131_072  # held for a model that is not known here
WIDELY_TAKEN_LIMIT = 8192  # asked of such a model, since a limit above its own would be an error
GENERATED_IMAGE_TOKENS = 8000

# The first match counts. They are searched for, because resellers put their own prefix first.
_MAX_OUTPUT = (
    (r"gpt-4o|gpt-audio|gpt-5[.\d]*-chat", 16_384),
    (r"gpt-4\.1", 32_768),
    (r"gpt-5-pro", 272_000),
    (r"gpt-[56]", 128_000),
    (r"(^|/)o[134]($|-)", 100_000),
    (r"claude-(haiku|sonnet|opus)-4[-.]5", 64_000),
    (r"claude-[a-z]+-(4[-.][678]|5)", 128_000),
    (r"gemini-(2\.5|3)", 65_536),
    (r"deepseek-(flash|v4)", 393_216),
)


@lru_cache(1024)
def max_output(model: str) -> int | None:
    return next((tokens for pattern, tokens in _MAX_OUTPUT if re.search(pattern, model.lower())), None)


def image_tokens(model: str) -> int:
    return 50_000 if "gpt-4o-mini" in model else 6000


def is_openai(model: str) -> bool:
    return bool(re.match(r"gpt-\d|o\d", model))
