"""Checks the links from a page to the rest of the repository. The site does not hold those files, so it names them."""

import logging
import re
from pathlib import Path

log = logging.getLogger("mkdocs.hooks.repository_links")

LINK_UPWARDS = re.compile(r"\[([^\]]+)\]\((\.\./[^)#]+)(?:#[^)]*)?\)")


def on_page_markdown(markdown, page, config, files):
    docs = Path(config.docs_dir).resolve()

    def rewrite(link):
        target = (docs / page.file.src_uri).parent.joinpath(link[2]).resolve()
        if target.is_relative_to(docs):
            return link[0]
        if not target.exists():
            log.warning("%s links to %s, which does not exist", page.file.src_uri, link[2])
        return f"{link[1]} (`{target.relative_to(docs.parent)}` in the repository)"

    return LINK_UPWARDS.sub(rewrite, markdown)
