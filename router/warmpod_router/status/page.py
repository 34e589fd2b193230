"""Joins the page's files into one answer, which may load nothing else."""

import base64
import hashlib
from importlib.resources import files

from aiohttp import web

_SCRIPTS = ("common.js", "request.js", "charts.js", "tables.js", "tenants.js", "warnings.js", "main.js")


class Page:
    def __init__(self) -> None:
        html, style, script = _read("page.html"), _read("page.css"), "\n".join(map(_read, _SCRIPTS))
        html = html.replace("<style></style>", f"<style>{style}</style>")
        self._html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
        policy = (
            f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; connect-src 'self'; "
            "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
        self._headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    async def serve(self, _: web.Request) -> web.Response:
        return web.Response(text=self._html, content_type="text/html", headers=self._headers)


def _read(name: str) -> str:
    return files("warmpod_router.status").joinpath("assets", name).read_text("utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
