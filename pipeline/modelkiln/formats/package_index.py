"""Gets one pinned source archive from the package index that pip is configured with.

`pip download` would run the archive's build system just to read its metadata.
"""

import ast
import hashlib
import html
import os
import re
import ssl
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

import httpx

from modelkiln_serve.common.errors import MachineError

_SECTIONS = (":env:", "download", "install", "global")
_ASK_DEFAULT = "from pip._internal.models.index import PyPI; print(PyPI.simple_url)"


def _python(*arguments: str) -> str:
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def _pip_settings() -> dict[str, str]:
    pairs = (line.partition("=") for line in _python("-m", "pip", "config", "list").splitlines())
    listed = {key: str(ast.literal_eval(value)) for key, _, value in pairs if value}
    return {
        key.removeprefix(f"{section}."): value
        for section in reversed(_SECTIONS)
        for key, value in listed.items()
        if key.startswith(f"{section}.")
    }


def _listings(project: str, settings: dict[str, str]) -> list[str]:
    """Pages and folders that may offer the project's files, local ones first."""
    indexes = []
    if settings.get("no-index", "").lower() not in ("1", "true", "yes"):
        # An environment made by uv has no pip to ask.
        chosen = settings.get("index-url") or os.environ.get("PIP_INDEX_URL")
        chosen = chosen or os.environ.get("UV_DEFAULT_INDEX") or _default_index()
        indexes = [*chosen.split(), *settings.get("extra-index-url", "").split()]
    pages = (f"{index.rstrip('/')}/{project}/" for index in indexes)
    return [*settings.get("find-links", "").split(), *pages]


def _default_index() -> str:
    bundled = (
        "import ensurepip, pathlib, sys; "
        "sys.path += map(str, pathlib.Path(ensurepip.__file__).parent.glob('_bundled/pip*.whl')); "
    )
    return _python("-c", _ASK_DEFAULT) or _python("-c", bundled + _ASK_DEFAULT)


def _content(client: httpx.Client, listing: str, file_name: str) -> Iterator[bytes]:
    url = urlsplit(listing)
    if url.scheme not in ("http", "https"):
        folder = Path(url2pathname(url.path) if url.scheme == "file" else listing)
        yield (folder / file_name).read_bytes()
        return
    page = client.get(listing, headers={"Accept": "text/html"}).raise_for_status()
    links = map(html.unescape, re.findall(r"""href=["']([^"']+)""", page.text))
    link = next((link for link in links if urlsplit(link).path.endswith(file_name)), None)
    if not link:
        raise FileNotFoundError(file_name)
    with client.stream("GET", urljoin(str(page.url), link)) as response:
        yield from response.raise_for_status().iter_bytes()


def download_archive(project: str, file_name: str, sha256: str, destination: Path) -> None:
    settings, reasons = _pip_settings(), []
    verify = ssl.create_default_context(cafile=settings["cert"]) if "cert" in settings else True
    options = {"follow_redirects": True, "timeout": 60}
    with httpx.Client(verify=verify, proxy=settings.get("proxy"), **options) as client:  # type: ignore[arg-type]
        for listing in _listings(project, settings):
            # An index's address can hold a password, so only its host is ever shown.
            place, digest = urlsplit(listing).hostname or "a local folder", hashlib.sha256()
            try:
                with destination.open("wb") as file:
                    for chunk in _content(client, listing, file_name):
                        digest.update(chunk)
                        file.write(chunk)
            except (httpx.HTTPError, FileNotFoundError, NotADirectoryError) as error:
                reasons.append(f"{place}: {type(error).__name__}")
                continue
            if digest.hexdigest() == sha256:
                return
            reasons.append(f"{place}: its SHA-256 is not the pinned one")
    raise MachineError(f"cannot get {file_name} ({'; '.join(reasons) or 'no index is set'})")
