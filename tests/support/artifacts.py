"""Small stand-in artifacts, for tests in which what the files hold does not matter."""

import random

from modelkiln.repository.artifact import Artifact, describe_files
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln_serve.model.manifest import GateResult, Manifest, SourceRecord
from modelkiln_serve.model.settings import Serving

GGUF = "bot-Q4_K_M.gguf"
AWKWARD_TEXT = (
    "a | b <script>alert(1)</script> &amp; ]]> ![x](http://example.test/x) **b** _i_ `c` \\\n"
    '---\n# h\n```\n"><img src=x> {{ 7 * 7 }} é 日本'
)
_FIGURES = {
    "tensors": {"types": {"Q5_0": 0.6, "Q8_0": 0.4}, "bits_per_weight": 6.171},
    "fit": {
        "context": 512,
        "parallel": 2,
        "total_bytes": 3 * 10**8,
        "kv_cache_bytes": 10**8,
        "budget_bytes": 4 * 10**8,
        "memory_by_context": [[256, 2.5e8], [512, 3e8], [2048, 6e8]],
    },
    "quality": {"kl": 0.049, "top1": 0.91, "max_kl": 0.3, "tokens": 900, "by_kind": {"code": 0.1}},
    "smoke": {"samples": [{"prompt": "Say hello.", "reply": "Hello!", "finish_reason": "stop"}]},
}
MEASURED_GATES = [
    GateResult(gate="tokenizer", status="skipped", message="switched off", warnings=["rare text"]),
    *(
        GateResult(gate=gate, status="passed", message="fine", device="GPU.1", figures=figures)
        for gate, figures in _FIGURES.items()
    ),
]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def manifest_for(variant="Q4_K_M", **changes):
    is_gguf = variant.startswith("Q")
    fields = {
        "name": "acme/bot",
        "variant": variant,
        "format": "gguf" if is_gguf else "openvino",
        "quant": variant,
        "device": "CPU",
        "task": "chat",
        "entrypoint": f"bot-{variant}.gguf" if is_gguf else "openvino_model.xml",
        "source": SourceRecord(
            model="acme/base", commit="c" * 40, license="apache-2.0", parameters=134_515_008
        ),
        "recipe": {},
        "tools": {"modelkiln": "0.1.0"},
        "serving": Serving(context=512, parallel=2),
        "gates": [GateResult(gate="smoke", status="passed", message="answered", device="CPU")],
    }
    return Manifest(**fields | changes)


def add_artifact(root, variant="Q4_K_M", *, seed=0, files=None, **changes):
    """`files` adds to the usual ones; an integer stands for that many random bytes."""
    manifest = manifest_for(variant, **changes)
    usual = {manifest.entrypoint: 200_000, "LICENSE": b"Terms\n"}
    if manifest.format == "gguf":
        usual["Modelfile"] = f"FROM ./{manifest.entrypoint}\n# {seed}\n".encode()
    else:
        usual |= {"openvino_model.bin": 200_001, "config.json": b"{}", "extra/empty.txt": b""}
    repository = Repository(root)
    with repository.staging() as folder:
        for path, content in (usual | (files or {})).items():
            (folder / path).parent.mkdir(exist_ok=True)
            data = noise(content, f"{seed} {variant} {path}") if type(content) is int else content
            (folder / path).write_bytes(data)
        manifest.files = describe_files(folder)
        return repository.add(seal(Artifact(folder, manifest)))[0]


def contents(folder):
    """Every visible file."""
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    visible = (file for file in files if not any(part.startswith(".") for part in file.parts))
    return {file.as_posix(): (folder / file).read_bytes() for file in visible}


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
