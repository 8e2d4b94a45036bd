"""The manual builds as a self-contained site with search, and the build fails on a dead link or an unlisted page."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, ROOT


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=root, env={}, capture_output=True, text=True, timeout=180)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    built = build(ROOT, directory)
    assert built.returncode == 0, built.stderr
    return directory


def test_the_search_index_has_every_page(site):
    entries = json.loads((site / "search/search_index.json").read_text())["docs"]
    indexed = {entry["location"].partition("#")[0] for entry in entries}
    sources = {str(page.relative_to(ROOT)).removeprefix("docs/") for page in PAGES} - {"README.md"}
    assert indexed == {source.replace("README", "index").replace(".md", ".html") for source in sources}
    found = {entry["location"] for entry in entries if "model_not_priced" in entry["text"]}
    assert "how-to/troubleshooting.html#a-call-is-refused" in found


def test_pages_load_only_the_sites_own_files(site):
    resource = re.compile(r"<(?:script|link|img|iframe)\b[^>]*?(?:src|href)=\"([^\"]+)\"")
    pages = [page for page in site.rglob("*.html") if page.name != "404.html"]
    loaded = [(page, url) for page in pages for url in resource.findall(page.read_text())]
    assert loaded
    assert [(page.name, url) for page, url in loaded if not (page.parent / url).is_file()] == []


def test_the_build_reports_dead_links_and_pages_outside_the_navigation(tmp_path):
    for source in [*PAGES, ROOT / "mkdocs.yml", ROOT / "scripts/docs_hooks.py"]:
        copy = tmp_path / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    (tmp_path / "docs/unlisted.md").write_text("# Unlisted\n\n[A link](no-such-page.md)\n")
    (tmp_path / "SECURITY.md").write_text("# Security\n\n[A link](docs/index.md#no-such-heading)\n")
    built = build(tmp_path, tmp_path / "site")
    warnings = "".join(re.findall(r"^WARNING.*(?:\n  .*)*", built.stderr, re.MULTILINE))
    assert built.returncode == 1
    assert [name for name in ("- unlisted.md", "no-such-page.md", "#no-such-heading") if name not in warnings] == []
