"""MkDocs hooks for the pages outside docs/. Links are written for a code host, and adapted here for the site."""

import logging
import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

OUTSIDE_PAGES = ("sdk/README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")
RELATIVE_LINK = re.compile(r"\[(?P<text>(?:[^\[\]]|\[[^\[\]]*\])+)\]\((?P<path>[^):#\s]+)(?P<anchor>#[^)\s]*)?\)")

log = logging.getLogger("mkdocs.hooks")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages that are outside docs/ to the site."""
    root = Path(config.docs_dir).parent
    for path in OUTSIDE_PAGES:
        files.append(File(path, str(root), config.site_dir, config.use_directory_urls))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Point each link at its target's place in the site. A link to a file that the site lacks becomes plain text."""
    site_paths = {Path(file.abs_src_path).resolve(): file.src_uri for file in files if file.abs_src_path}

    def adapt(link: re.Match[str]) -> str:
        target = (Path(page.file.abs_src_path).parent / link["path"]).resolve()
        if target in site_paths:
            path = os.path.relpath(site_paths[target], Path(page.file.src_uri).parent)
            return f"[{link['text']}]({path}{link['anchor'] or ''})"
        if not target.exists():
            log.warning("%s links to %s, which does not exist.", page.file.src_uri, link["path"])
        return link["text"]

    return RELATIVE_LINK.sub(adapt, markdown)
