"""Makes sure that an engine loads only the files that were proven, or that it loaded before."""

from contextlib import suppress
from pathlib import Path

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import Stamp, combined_digest, file_sha256, short_digest, stamp_of
from modelkiln_serve.model.layout import kept_versions, root_of
from modelkiln_serve.model.manifest import DAMAGE_REMEDY, read_manifest
from modelkiln_serve.model.spec import ModelSpec


def pinned(spec: ModelSpec, known: Stamp | None) -> tuple[ModelSpec, Stamp]:
    """Finds the model's files and checks their digest. Returns the updated spec and their stamp.

    Files whose stamp equals `known` are not hashed again.
    """
    spec = locate_version(spec) or spec
    stamp = stamp_of(spec.files)
    if stamp == known:
        return spec, stamp
    digest = combined_digest(file_sha256(file) for file in spec.files if file.is_file())
    if spec.digest not in (None, digest):
        remedy = "POST /v1/config/reload takes what is there now" if known else DAMAGE_REMEDY
        raise GateError(
            f"the files at {spec.path} are not those that were {'loaded' if known else 'proven'} "
            f"(digest {short_digest(digest)}, not {short_digest(spec.digest or '')}); {remedy}"
        )
    return spec.model_copy(update={"digest": digest}), stamp


def require_unchanged(spec: ModelSpec, stamp: Stamp) -> None:
    if stamp_of(spec.files) != stamp:
        raise GateError(f"the files at {spec.path} changed while they were being loaded")


def locate_version(spec: ModelSpec) -> ModelSpec | None:
    """Returns the spec with the current paths of its version, or None if that has been deleted.

    An export or a rollback can move the served version among the kept ones, or free it.
    """
    if not (home := spec.artifact) or not (root := root_of(home)):
        return spec
    for folder in (home, *kept_versions(root, home.absolute().relative_to(root).as_posix())):
        with suppress(GateError):
            if read_manifest(folder).digest == spec.digest:
                paths = {key: getattr(spec, key) for key in ("path", "projector")}
                moved = {key: _moved(path, home, folder) for key, path in paths.items() if path}
                return spec.model_copy(update=moved)
    return None


def _moved(path: Path, old: Path, new: Path) -> Path:
    return new / path.relative_to(old) if path.is_relative_to(old) else path
