"""Defines the commands `publish` and `pull`, and the signing options that others share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import modelkiln
from modelkiln.cli.verb import verb
from modelkiln_serve.common.errors import InputError

Body = Callable[..., "modelkiln.Report"]

plain_http_option = click.option(
    "--plain-http", is_flag=True, help="Reach an OCI registry on another machine without TLS."
)


def signer_options(function: Body) -> Body:
    """Gives the function a `signer`, which is None unless the user asked for one."""

    @click.option("--sign-key", metavar="FILE", help="Sign with this EC private key (PEM).")
    @click.option("--sign-keyless", is_flag=True, help="Sign through Sigstore, as this CI job.")
    @functools.wraps(function)
    def with_signer(sign_key: str | None, sign_keyless: bool, **options: Any) -> "modelkiln.Report":
        if sign_key is not None and sign_keyless:
            raise InputError("give either --sign-key or --sign-keyless")
        wanted = sign_key is not None or sign_keyless
        return function(signer=modelkiln.Signer(sign_key) if wanted else None, **options)

    return with_signer


def verifier_options(function: Body) -> Body:
    """Gives the function a `verifier`, which is None unless the user asked for one."""

    @click.option("--public-key", metavar="FILE", help="Require a signature by this key (PEM).")
    @click.option("--identity", help="Require a Sigstore signature by this identity.")
    @click.option("--issuer", metavar="URL", help="The OIDC issuer of that identity.")
    @functools.wraps(function)
    def with_verifier(
        public_key: str | None, identity: str | None, issuer: str | None, **options: Any
    ) -> "modelkiln.Report":
        # An empty value, as from an unset CI variable, must not switch the check off.
        wanted = any(value is not None for value in (public_key, identity, issuer))
        verifier = (
            modelkiln.Verifier(public_key, identity=identity, issuer=issuer) if wanted else None
        )
        return function(verifier=verifier, **options)

    return with_verifier


@verb("publish")
@click.argument("path", type=click.Path(path_type=Path))
@click.argument("destination", metavar="DEST")
@click.option("--variant", help="Publish only this variant.")
@click.option("--dry-run", is_flag=True, help="Only show what would change, and who can read it.")
@click.option(
    "--public",
    is_flag=True,
    help="Others may read it, even if its source is private or gated. A new Hub repo is public.",
)
@plain_http_option
@signer_options
def publish(**options: Any) -> "modelkiln.Report":
    """Publish a proven artifact or repository, and read it back.

    DEST is a folder, hf://org/repo, oci://host/repo:tag or s3://bucket/prefix.
    """
    return modelkiln.publish(**options)


@verb("pull")
@click.argument("source", metavar="SRC")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--variant", help="Pull only this variant.")
@click.option("--digest", metavar="sha256:...", help="Take only the model with this digest.")
@plain_http_option
@verifier_options
def pull(**options: Any) -> "modelkiln.Report":
    """Fetch published artifacts into a repository, checking every byte.

    SRC is a folder, hf://org/repo, oci://host/repo:tag or s3://bucket/prefix.
    """
    return modelkiln.pull(**options)
