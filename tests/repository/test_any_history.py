"""Any run of commands on two repositories, against a simple model of what each must hold."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import modelkiln
from modelkiln.reports.describe import describe_placed
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln_serve.catalog import find_entries, manifest_of
from modelkiln_serve.model.digest import combined_digest, file_sha256, model_files
from modelkiln_serve.model.manifest import GateResult
from tests.support.artifacts import MEASURED_GATES, add_artifact

pytestmark = pytest.mark.slow

NAME, PLACE = "acme/bot:int4", "acme/bot/int4"
DEFERRED = [GateResult(gate="smoke", status="deferred", message="later")]
SIDES, KEEPS = st.sampled_from([0, 1]), st.sampled_from([None, None, None, 0, 1, 2, 3])
# Few enough that the same model often comes again.
SEEDS = st.integers(0, 5)
SMALL = {"openvino_model.xml": 50, "openvino_model.bin": 50, "openvino_tokenizer.bin": b"same"}


@dataclass
class Model:
    root: Path
    proven: list[str] = field(default_factory=list)
    """Digests: the one that is served, and then the earlier ones."""
    waiting: str | None = None
    keep: int = 1
    set_by_owner: bool = False
    writings: dict[str, set[str]] = field(default_factory=dict)
    """For each digest, the texts that the user has put into its folder."""

    def arrive(self, digest):
        if self.waiting == digest or self.proven[:1] != [digest]:
            self.waiting = None
        self.proven = [digest, *(d for d in self.proven if d != digest)][: self.keep + 1]

    def set_keep(self, keep):
        if keep is not None:
            self.keep, self.set_by_owner = keep, True

    def listed(self):
        return modelkiln.list_artifacts(self.root, versions=True).artifacts


class Repositories(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.folder, self.written = Path(tempfile.mkdtemp()), 0
        self.sides = [Model(self.folder / name) for name in "ab"]
        self.seen, self.named = [set(), set()], set()
        for side, model in enumerate(self.sides):
            model.root.mkdir()
            self.export(side, side, None, False)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def note(self, made):
        """Remembers which deletions the output has named."""
        said = "\n".join(made.in_words())
        self.named |= {old.digest for old in made.deleted if old.digest[7:19] in said}

    @rule(side=SIDES, seed=SEEDS, keep=KEEPS, deferred=st.booleans())
    def export(self, side, seed, keep, deferred):
        model = self.sides[side]
        changes = {"recipe": {} if keep is None else {"keep": keep}}
        changes |= {"gates": DEFERRED} if deferred else {}
        placed = add_artifact(model.root, "int4", seed=seed, files=SMALL, **changes)
        self.note(describe_placed(placed))
        model.set_keep(keep)
        if deferred:
            model.waiting = placed.manifest.digest
        else:
            model.arrive(placed.manifest.digest)

    @rule(side=SIDES)
    def prove(self, side):
        if not (model := self.sides[side]).waiting:
            return
        repository = Repository(model.root)
        folder = next((made.path for made in model.listed() if made.waiting), model.root / PLACE)
        proven = seal(Artifact.open(folder).updated(gates=MEASURED_GATES), repository=repository)
        if model.proven:
            self.note(describe_placed(repository.promote(proven)))
        model.arrive(model.waiting)

    @rule(side=SIDES, verb=st.sampled_from([modelkiln.pull, modelkiln.publish]))
    def send(self, side, verb):
        source, target = self.sides[side], self.sides[1 - side]
        if not source.proven:
            return
        sent = Artifact.open(source.root / PLACE)
        if sent.own_files() if verb is modelkiln.publish else sent.is_edited("README.md"):
            with pytest.raises(modelkiln.GateError):
                verb(source.root, target.root)
            return
        (made,) = verb(source.root, target.root).artifacts
        self.note(made)
        if verb is modelkiln.pull or made.plan["upload"]:
            if not target.set_by_owner:
                target.keep = max(target.keep, sent.recipe.keep or 0)
            target.arrive(source.proven[0])

    @rule(side=SIDES, steps=st.integers(1, 2))
    def roll_back(self, side, steps):
        if len((model := self.sides[side]).proven) <= steps:
            return
        wanted = model.proven.pop(steps)
        number = next(m.version for m in model.listed() if m.verified and m.digest == wanted)
        modelkiln.rollback(model.root, NAME, to=number if steps > 1 else None)
        model.proven.insert(0, wanted)

    @rule(side=SIDES, keep=st.integers(0, 3))
    def keep(self, side, keep):
        if (model := self.sides[side]).proven:
            self.note(modelkiln.keep(model.root, NAME, keep).artifacts[0])
            model.set_keep(keep)
            del model.proven[keep + 1 :]

    @rule(side=SIDES, what=st.sampled_from(["versions", "waiting", "all"]))
    def remove(self, side, what):
        model = self.sides[side]
        if not model.proven or (what == "waiting" and not model.waiting):
            return
        flags = {} if what == "all" else {what: True}
        self.note(modelkiln.remove(model.root, NAME, **flags).artifacts[0])
        if what == "all":
            self.sides[side] = Model(model.root)
        elif what == "waiting":
            model.waiting = None
        else:
            del model.proven[1:]

    @rule(side=SIDES, path=st.sampled_from(["README.md", "NOTES.txt", "eval/run.json", ".todo"]))
    def write(self, side, path):
        if (model := self.sides[side]).proven:
            self.written += 1
            (file := model.root / PLACE / path).parent.mkdir(exist_ok=True)
            with file.open("a") as stream:
                stream.write(text := f"<writing {self.written}>")
            model.writings.setdefault(model.proven[0], set()).add(text)

    @invariant()
    def each_holds_what_its_model_says(self):
        for side, model in enumerate(self.sides):
            listed = model.listed()
            proven = [made for made in listed if made.verified]
            assert [made.digest for made in proven] == model.proven
            assert sum(not made.verified for made in listed) <= 1 + 3
            if model.waiting:
                aside = [made.digest for made in listed if made.waiting or not model.proven]
                assert aside[:1] == [model.waiting]
            now = {made.digest for made in listed}
            assert self.seen[side] - now <= self.named, "a version went without a word"
            self.seen[side] = now
            model.writings = {d: texts for d, texts in model.writings.items() if d in model.proven}
            for made in proven:
                assert not Artifact.open(made.path).damage()
                files = [file for file in made.path.rglob("*") if file.is_file()]
                assert all(file.stat().st_nlink == 1 for file in files)
                held = b"".join(file.read_bytes() for file in files)
                assert all(text.encode() in held for text in model.writings.get(made.digest, ()))
        self.named = set()

    @invariant()
    def the_configs_serve_the_last_proven_version(self):
        for model in (model for model in self.sides if model.proven):
            (entry,) = find_entries(model.root)
            files = model_files(entry.path, None, [f.path for f in manifest_of(entry).files])
            assert NAME in entry.names
            assert combined_digest(map(file_sha256, files)) == model.proven[0]


TestRepositories = Repositories.TestCase
TestRepositories.settings = settings(
    max_examples=25,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
