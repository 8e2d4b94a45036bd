"""The endpoint of smart routing's judge, which is not served."""

from counterfoil.wire.base import Endpoint
from counterfoil.wire.chat import CHAT, COMPLETIONS

JUDGE = Endpoint(CHAT, COMPLETIONS.route)
JUDGE_PATH = "/internal/routing-judge"  # in its row; nothing is served there
