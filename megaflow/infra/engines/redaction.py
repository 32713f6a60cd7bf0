"""Keeps an endpoint's key, and any token in its URL's path, out of errors and events."""

import hashlib
import re
from urllib.parse import unquote, urlsplit

PLAIN_SEGMENT = re.compile(r"|v\d+(beta|alpha)?\d?|api|openai|anthropic|compatible-mode|paas|inference")
SHORTEST_TOKEN = 6
"""A shorter part of a path is hidden in the URL, but not looked for in a server's words."""
ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}


def public_url(url: str) -> str:
    """Unusual parts of the path become a short hash, which still tells two replicas on one host apart."""
    parts = urlsplit(url)
    segments = (
        it if PLAIN_SEGMENT.fullmatch(it) else f"***{hashlib.sha256(it.encode()).hexdigest()[:4]}"
        for it in parts.path.split("/")
    )
    return f"{parts.scheme}://{parts.netloc}{'/'.join(segments)}"


def redact(text: str, url: str, key: str = "") -> str:
    root = url.removesuffix("/v1")
    text = text.replace(root, public_url(root))
    segments = [it for it in urlsplit(url).path.split("/") if not PLAIN_SEGMENT.fullmatch(it)]
    tokens = [unquote(it) for it in segments if len(it) >= SHORTEST_TOKEN]
    for secret in filter(None, (key, *tokens)):
        text = re.sub("".join(map(_spellings, secret)), "***", text, flags=re.I)
    return text


def _spellings(character: str) -> str:
    """As it is, or escaped for JSON (which proxies nest), a URL or HTML."""
    code = ord(character)
    ways = [rf"\\{{0,7}}{re.escape(character)}", rf"\\{{1,8}}u{code:04x}", f"%{code:02x}", f"&#0*{code};"]
    ways += [f"&#x0*{code:x};", *([f"&{ENTITIES[character]};"] if character in ENTITIES else [])]
    return f"(?:{'|'.join(ways)})"
