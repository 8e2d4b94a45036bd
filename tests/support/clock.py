"""A clock for a gateway process that the test can move."""

from counterfoil.core.clock import DAY_US, now_us

SITE_CUSTOMIZE = """
import pathlib, time

real = time.time_ns
time.time_ns = lambda: real() + int(pathlib.Path(__file__).with_name("shift_us").read_text()) * 1000
"""


class Clock:
    """Give `env` to the gateway. Its clock starts at noon UTC, so that no test crosses midnight."""

    def __init__(self, folder):
        self.folder, self.env = folder, {"PYTHONPATH": str(folder)}
        self._until_noon = DAY_US // 2 - now_us() % DAY_US
        (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        self.shift(0)

    def shift(self, days):
        """Set the clock so many days after the day on which it started."""
        (self.folder / "next").write_text(str(self._until_noon + days * DAY_US))
        (self.folder / "next").replace(self.folder / "shift_us")
