"""Defines `modelkiln.json`: what an artifact is, how it is served, and what has been proven."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import combined_digest, is_model_file
from modelkiln_serve.model.names import Name, Variant
from modelkiln_serve.model.settings import Format, Serving, Task

MANIFEST_FILE = "modelkiln.json"
REFERENCE_FILE = "modelkiln-reference.json"
FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 64 * 2**20

DAMAGE_REMEDY = "export or pull the artifact again, roll it back, or remove it"

GateStatus = Literal["passed", "failed", "deferred", "skipped"]


class NewerFormatError(GateError):
    """The manifest was written by a later release. That is not damage."""


def _inside_artifact(path: str) -> str:
    parts = path.split("/")
    if any(part in ("", ".", "..") for part in parts) or set(path) & set("\\:\0\n\r"):
        raise ValueError(f"{path!r} is not a path inside the artifact")
    return str(PurePosixPath(path))


RelativePath = Annotated[str, AfterValidator(_inside_artifact)]


class Record(BaseModel):
    # Keys that a later release adds survive a rewrite by this one.
    model_config = ConfigDict(extra="allow")


class FileEntry(Record):
    path: RelativePath
    size: int = Field(ge=0)
    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class TensorEntry(Record):
    name: str
    shape: list[int]
    """Outermost dimension first, as in NumPy."""
    dtype: str


class GateResult(Record):
    gate: str
    status: GateStatus
    message: str
    warnings: list[str] = []
    device: str | None = None
    """The device that the gate ran on; none for a gate that only reads files."""
    figures: dict[str, Any] = {}
    """What the gate measured; each gate's section of the manual lists the keys."""


Access = Literal["open", "gated", "private", "unknown"]


class Terms(Record):
    """The terms on which a model or an adapter was given out."""

    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    access: Access | None = None
    """Who may download it from the Hub: `unknown` if the Hub was not asked, None for a folder."""


class SourceTerms(Terms):
    """The base model's terms, and beside them the adapter's."""

    adapter_terms: Terms | None = None

    @property
    def licences(self) -> list[Terms]:
        """Returns the terms of the base model and the adapter, where they name a licence."""
        both = (self, self.adapter_terms)
        return [terms for terms in both if terms and (terms.license or terms.license_name)]


class SourceRecord(SourceTerms):
    """The checkpoint that an artifact was made from."""

    model: str | None = None
    """The Hub id; none for a local folder, whose path is never recorded."""
    commit: str | None = None
    adapter: str | None = None
    """The merged adapter's Hub id, or its folder's name."""
    folder: str | None = None
    """The name of a local checkpoint's folder, without its path."""
    fingerprint: str | None = None
    """A digest of the source's files, with any adapter merged. It tells two trainings apart."""
    dequantized: str | None = None
    """FP8, MXFP4 or bitsandbytes, if the gates' reference is the source turned back into floats."""
    transformers: str | None = None
    """The version of transformers that ran the source for the gates."""
    architecture: str = ""
    parameters: int = 0

    @property
    def identity(self) -> str | None:
        """Returns the id that tells this source from another training of the model.

        A commit is preferred, since a fingerprint can change with modelkiln's release.
        """
        return self.commit if self.commit and not self.adapter else self.fingerprint


class Quantization(Record):
    method: str
    """`stock`, `imatrix`, `nncf` (AWQ or scale estimation) or `solver`."""
    note: str
    """What was done and why, in a sentence."""
    remedy: str
    """What to try next if the artifact is too far from the source."""
    stock_kl: float | None = None
    """The KL of the stock quantizer's file, if `effort: auto` tried it."""
    calibration_tokens: int | None = None
    """The number of tokens that it was calibrated on."""


class ContextLimit(Record):
    """A context length beyond which the runtime ignores a setting that the source obeys."""

    tokens: int
    reason: str


class ArtifactId(Record):
    """What is known of an artifact before it is made."""

    name: Name
    variant: Variant
    format: Format

    @property
    def served_name(self) -> str:
        return f"{self.name}:{self.variant}"

    @property
    def location(self) -> str:
        """Returns the path of the artifact's folder within a repository."""
        return f"{self.name}/{self.variant}"


class Manifest(ArtifactId):
    """The content of `modelkiln.json`."""

    format_version: int = FORMAT_VERSION
    default: bool = False
    quant: str
    device: str
    task: Task
    entrypoint: RelativePath
    """The file that a runtime opens: the GGUF, or the IR's XML."""
    projector: RelativePath | None = None
    """A vision GGUF's second file."""
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    first_created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    """Kept when a variant is exported again, so that the plain name does not move."""
    source: SourceRecord
    recipe: dict[str, Any]
    tools: dict[str, str]
    serving: Serving
    quantization: Quantization | None = None
    context_limit: ContextLimit | None = None
    oldest_release: str | None = Field(default=None, pattern=r"^\d{4}\.\d$")
    """The oldest OpenVINO release that runs an IR. A server's config can need a later one."""
    left_out: dict[str, str] = {}
    """Maps each server that would answer wrongly, and so gets no config, to the reason."""
    weight_bytes: int = 0
    bits_per_weight: float = 0
    files: list[FileEntry] = []
    """Every file of the artifact but this manifest and a signature."""
    gated_digest: str = ""
    """`files_digest()` at the time of the gates: it binds their results to those bytes."""
    gates: list[GateResult] = []
    tensors: list[TensorEntry] = []

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def digest(self) -> str:
        """Returns the digest of the files that an engine reads, as the server reports it."""
        return combined_digest(file.sha256 for file in self.files if is_model_file(file.path))

    @property
    def verified(self) -> bool:
        """Tells whether `smoke` has passed, and no gate has failed or is still to run."""
        smoked = any(gate.gate == "smoke" and gate.status == "passed" for gate in self.gates)
        return smoked and all(gate.status in ("passed", "skipped") for gate in self.gates)

    def gate(self, name: str) -> GateResult | None:
        return next((result for result in self.gates if result.gate == name), None)

    def cut_files(self, folder: Path) -> dict[str, str]:
        """Returns a message for each file that is missing or has the wrong size. Reads no file."""
        found = {}
        for entry in self.files:
            if not (file := folder / (path := entry.path)).is_file():
                found[path] = f"{path} is missing"
            elif (size := file.stat().st_size) != entry.size:
                found[path] = f"{path} has {size} bytes, and the manifest says {entry.size}"
        return found

    def files_digest(self) -> str:
        lines = sorted(f"{file.sha256} {file.size} {file.path}\n" for file in self.files)
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    def to_bytes(self) -> bytes:
        return (self.model_dump_json(indent=1) + "\n").encode()


def parse_manifest(data: bytes, origin: str) -> Manifest:
    """Parses a manifest, or raises GateError. `origin` names the file in errors."""
    remedy = DAMAGE_REMEDY
    if len(data) > MAX_MANIFEST_BYTES:
        raise GateError(f"{origin} is over the limit of {MAX_MANIFEST_BYTES} bytes; {remedy}")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise GateError(f"{origin} is not valid JSON ({error}); {remedy}") from error
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise GateError(f"{origin} has no valid format_version; {remedy}")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{origin} has format version {version}, and this modelkiln reads up to "
            f"{FORMAT_VERSION}; upgrade modelkiln"
        )
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise GateError(f"{origin} is damaged at {key}: {first['msg']}; {remedy}") from error


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        if not path.is_file():
            raise GateError(f"{path} is missing, so nothing there is proven; {DAMAGE_REMEDY}")
        with path.open("rb") as file:
            return parse_manifest(file.read(MAX_MANIFEST_BYTES + 1), str(path))
    except PermissionError as error:
        raise GateError(f"{path} cannot be read ({error.strerror})") from error


def plain_name_rank(manifest: Manifest) -> tuple[bool, float, str]:
    """Returns a sort key by which the first variant answers to the plain name.

    That is the newest one marked as default, or else the one that was exported first.
    """
    age = -manifest.created.timestamp() if manifest.default else manifest.first_created.timestamp()
    return not manifest.default, age, manifest.variant
