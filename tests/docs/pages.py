"""The Markdown pages that the tests of the manual read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = {page: page.read_text() for page in [*ROOT.glob("*.md"), ROOT / "sdk/README.md", *MANUAL]}
