"""Gets one pinned source archive from the package index that pip is configured with.

`pip download` would run the archive's build system just to read its metadata.
"""

import ast
import os
import ssl
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.model.digest import file_sha256

_SECTIONS = (":env:", "download", "install", "global")


def _pip_settings() -> dict[str, str]:
    """Reads pip's settings through `pip config list`, since pip has no API for them."""
    command = [sys.executable, "-P", "-m", "pip", "config", "list"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    pairs = (line.partition("=") for line in printed.splitlines())
    listed = {key: str(ast.literal_eval(value)) for key, _, value in pairs if value}
    # An environment made by uv has no pip to ask.
    variables = ((k.removeprefix("PIP_"), v) for k, v in os.environ.items() if k.startswith("PIP_"))
    listed |= {f":env:.{key.lower().replace('_', '-')}": value for key, value in variables if value}
    return {
        key.removeprefix(f"{section}."): value
        for section in reversed(_SECTIONS)
        for key, value in listed.items()
        if key.startswith(f"{section}.")
    }


def _tls_context(settings: dict[str, str], *, verifies: bool) -> ssl.SSLContext:
    """Builds a context that trusts the system's authorities, certifi's, and any that pip names."""
    import certifi

    context = ssl.create_default_context()
    if not verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    named = settings.get("cert"), *map(os.getenv, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    try:
        for name in filter(None, (certifi.where(), *named)):
            path = Path(name).expanduser()
            context.load_verify_locations(*((None, path) if path.is_dir() else (path,)))
        if name := settings.get("client-cert", ""):
            context.load_cert_chain(Path(name).expanduser())
    except OSError as error:
        raise MachineError(f"cannot read pip's certificates in {name}: {error}") from error
    return context


def _trusted_mounts(settings: dict[str, str]) -> dict[str, Any]:
    """Builds a transport that checks no certificate for each of pip's trusted hosts.

    The finder's own `trusted_hosts` would reach them without the proxy.
    """
    from httpx2 import HTTPTransport

    mounts, proxies = {}, getproxies()
    for host in settings.get("trusted-host", "").split():
        usual = None if proxy_bypass(host) else proxies.get("https") or proxies.get("all")
        unchecked = _tls_context(settings, verifies=False)
        mounts[f"https://{host}"] = HTTPTransport(unchecked, proxy=settings.get("proxy", usual))
    return mounts


def _cause(error: Exception) -> str:
    """Describes an error without quoting the index's address, which can hold a password."""
    from httpx2 import HTTPStatusError, NetworkError

    if isinstance(error, HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    if isinstance(error, NetworkError):
        remedy = "; set pip's cert or trusted-host" if "CERTIFICATE" in str(error) else ""
        return f"{error}{remedy}"
    return "not there" if isinstance(error, KeyError) else type(error).__name__


def _finders(settings: dict[str, str]) -> Iterator[Any]:
    """Yields a finder for each of pip's `find-links` and then each index, with pip's logins."""
    from unearth import PackageFinder
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    links, indexes = settings.get("find-links", "").split(), []
    if settings.get("no-index", "").lower() not in ("1", "true", "yes"):
        named = settings.get("index-url"), os.getenv("UV_DEFAULT_INDEX")
        first = next(filter(None, named), PackageFinder().sources[0]["url"])
        indexes = [first, *settings.get("extra-index-url", "").split()]

    class Client(PyPIClient):  # type: ignore[misc]
        def iter_secure_origins(self) -> list[tuple[str, str, str]]:
            """Allows every origin. The file is pinned by its digest, so plain HTTP is safe."""
            return [("*", "*", "*")]

    with Client(
        verify=_tls_context(settings, verifies=True),
        mounts=_trusted_mounts(settings),
        proxy=settings.get("proxy"),
        timeout=60,
        follow_redirects=True,
        auth=MultiDomainBasicAuth(prompting=False, index_urls=indexes),
    ) as client:
        yield from (PackageFinder(client, find_links=[url]) for url in links)
        yield from (PackageFinder(client, index_urls=[url]) for url in indexes)


def download_archive(project: str, file_name: str, sha256: str, destination: Path) -> None:
    """Downloads a project's file from the first of pip's places that has it with this digest."""
    reasons = []
    for finder in _finders(_pip_settings()):
        page = finder.sources[0]["url"]
        place = urlsplit(page).hostname or "a local folder"
        try:
            if page.startswith("http") and finder.sources[0]["type"] == "index":
                # The finder would take a refusal for an empty page.
                finder.session.get(f"{page.rstrip('/')}/{project}/").raise_for_status()
            links = (found.link for found in finder.find_all_packages(project, allow_yanked=True))
            url = {link.filename: link.normalized for link in links}[file_name]
            with finder.session.get_stream(url) as reply, destination.open("wb") as file:
                file.writelines(reply.raise_for_status().iter_bytes())
        except OSError:  # This machine's disk.
            raise
        except Exception as error:  # Each kind of place fails in its own way.
            reasons.append(f"{place}: {_cause(error)}")
        else:
            if file_sha256(destination) == sha256:
                return
            reasons.append(f"{place}: its SHA-256 is not the pinned one")
    raise MachineError(f"cannot get {file_name} ({'; '.join(reasons) or 'no index is set'})")
