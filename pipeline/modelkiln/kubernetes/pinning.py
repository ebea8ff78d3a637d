"""Finds the address from which every pod, however late it starts, pulls this very artifact."""

from typing import NamedTuple

from modelkiln.destinations import modelpack
from modelkiln.destinations.address import open_destination
from modelkiln.destinations.base import local_files
from modelkiln.destinations.oci import OciDestination
from modelkiln.destinations.registry import digest_of
from modelkiln.repository.artifact import Artifact
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.model.manifest import MANIFEST_FILE


class Pin(NamedTuple):
    address: str
    unchecked: str | None = None
    """Why the source could not be asked whether it holds the artifact."""


def pin(artifact: Artifact, source: str, plain_http: bool) -> Pin:
    destination, manifest = open_destination(source, plain_http=plain_http), artifact.manifest
    if "://" not in destination.url:
        raise InputError(
            f"a pod cannot reach the folder {source}; publish to oci://, hf:// or s3://, and give "
            "that as --from"
        )
    files = local_files(artifact)
    own = next(file for file in files if file.path == MANIFEST_FILE)
    try:
        with destination.translate_errors():
            found = (remote for remote in destination.find(manifest.variant) if remote.holds(own))
            remote = next(found, None)
    except MachineError as error:
        # A cluster's own registry is often out of reach from outside. Its digest can be computed.
        if isinstance(destination, OciDestination):
            image = modelpack.render(manifest, files)[1]
            return Pin(destination.address_of(digest_of(image)), str(error))
        return Pin(destination.url, str(error))
    if not remote:
        raise InputError(
            f"{destination.url} does not hold this version of {manifest.served_name}; publish it "
            "there first"
        )
    return Pin(remote.permanent_address or remote.address)
