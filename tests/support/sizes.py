"""Tests of bulk run at a smaller size, unless COUNTERFOIL_TEST_FULL_SIZE=1."""

import os


def size(usual, *, full):
    return full if os.environ.get("COUNTERFOIL_TEST_FULL_SIZE") == "1" else usual
