"""Describes the model under test in the same terms, whether modelkiln or another tool made it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from modelkiln.formats import BACKENDS, INSPECTORS, RUNTIMES
from modelkiln.formats.inspecting import Inspector, RuntimeInfo
from modelkiln.recipe.recorded import RecordedRecipe
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers import is_listed
from modelkiln.repository.figures import remedy
from modelkiln_serve.catalog import discover
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.model.files import ModelFacts, read_facts
from modelkiln_serve.model.manifest import GateResult, Manifest
from modelkiln_serve.model.names import name_from
from modelkiln_serve.model.settings import Format, ServeOptions, Task
from modelkiln_serve.model.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Subject:
    """One model under test. The defaults are those of a foreign model, which has no manifest."""

    format: Format
    path: Path
    """What the engine opens: the GGUF file, or the IR folder."""
    device: str
    names: list[str]
    request_names: list[str]
    """The same names, starting with the one that every server knows."""
    task: Task | None = None
    """The task, if it is known without opening the model's files."""
    remedy: str = remedy(None)
    """What to advise if quantizing has cost too much."""
    recipe: RecordedRecipe = field(default_factory=RecordedRecipe)
    results: Mapping[str, GateResult] = field(default_factory=dict)
    """The results that earlier runs recorded, by gate."""

    serve: ServeOptions
    """The `serve` keys as the recipe and the command give them."""
    fit_options: ServeOptions
    """The settings that must fit in memory."""
    scoring_options: ServeOptions
    """The settings under which `quality` scores it."""
    served_path: Path
    """What the bundled server is started on: the model, or a repository that lists it."""
    server_flags: Sequence[str] = ()
    catalog_choices: Mapping[str, Any] = field(default_factory=dict)
    """The same choices as `server_flags`, as arguments of `discover`."""

    on_trial: bool = False
    """Whether it lies unsealed in a temporary repository, as during `export` and `smoke`."""
    is_being_proven: bool = False
    """Whether it is on trial and not yet proven, so that a gate which cannot run must fail."""
    artifact: Artifact | None = None
    entry: ConfigEntry | None = None
    """What a foreign model's serving config says, if it has one."""
    root: Path | None = None
    """The repository whose configs should list it."""

    @classmethod
    def of_artifact(
        cls, artifact: Artifact, device: str, serve: ServeOptions, root: Path | None, on_trial: bool
    ) -> Self:
        """Describes an artifact of ours. The serving settings in its manifest outrank `serve`."""
        manifest, pinned = artifact.manifest, artifact.manifest.serving.pinned()
        return cls(
            format=manifest.format,
            path=artifact.model_path,
            device=device,
            names=[manifest.served_name, manifest.name],
            request_names=[manifest.name, manifest.served_name],
            task=manifest.task,
            remedy=remedy(manifest.quantization),
            recipe=artifact.recipe,
            results={result.gate: result for result in manifest.gates},
            serve=serve,
            fit_options=serve.model_copy(update=pinned),
            scoring_options=ServeOptions().model_copy(update=pinned),
            # In a stored repository, the plain name may belong to another variant.
            served_path=root if root and on_trial and is_listed(manifest) else artifact.folder,
            on_trial=on_trial,
            is_being_proven=on_trial and not manifest.verified,
            artifact=artifact,
            root=root,
        )

    @classmethod
    def of_foreign(
        cls, entry: ConfigEntry, device: str, serve: ServeOptions, root: Path | None
    ) -> Self:
        """Describes another tool's model. `serve` outranks the settings in its config."""
        has_config = root or entry.device or entry.fault
        names = entry.names if has_config else [name_from(entry.path.name.removesuffix(".gguf"))]
        split = entry.split._asdict() if entry.split else {}
        configured = {**entry.limits, "kv_cache": entry.kv_cache, **split}
        flags = (f"--set={k}={v}" for k, v in serve.model_dump(exclude_none=True).items())
        return cls(
            format=entry.format,
            path=entry.path,
            device=device,
            names=names,
            request_names=names,
            serve=serve,
            fit_options=serve.with_defaults(split) if split else serve,
            scoring_options=serve.with_defaults(configured) if has_config else serve,
            served_path=root or entry.path,
            # The name leaves out any other models of its repository.
            server_flags=[f"--name={names[0]}", f"--device={device}", *flags],
            catalog_choices={"name": names[0], "device": device, "options": serve},
            entry=entry if has_config else None,
            root=root,
        )

    @property
    def manifest(self) -> Manifest | None:
        return self.artifact.manifest if self.artifact else None

    @property
    def inspector(self) -> Inspector:
        return INSPECTORS[self.format]

    @property
    def runtime(self) -> RuntimeInfo:
        return RUNTIMES[self.format]

    def facts(self) -> ModelFacts:
        """Reads its shape, size and task from its files. Raises if those are damaged."""
        return read_facts(self.format, self.path)

    def served_spec(self) -> ModelSpec:
        """Returns the spec that the bundled server runs it with."""
        return discover(self.served_path, **self.catalog_choices)[0]

    def has_passed(self, gate: str) -> bool:
        return gate in self.results and self.results[gate].status == "passed"

    def has_yet_to_pass(self, gate: str) -> bool:
        return gate in self.results and self.results[gate].status in ("deferred", "failed")

    @property
    def quants(self) -> list[str]:
        """The quants that it is labelled with: one, unless a label is wrong."""
        return [self.manifest.quant] if self.manifest else self.inspector.stated_quants(self.path)

    @property
    def bits(self) -> float:
        """The nominal bits per weight, which select the default limits."""
        # A mix is held to the limits of 4 bits, or of fewer if that is all it has.
        mixed = min(4, self.manifest.bits_per_weight) if self.manifest else 4
        nominal = BACKENDS[self.format].quants
        return min((nominal.get(quant, mixed) for quant in self.quants), default=4)
