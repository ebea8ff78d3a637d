"""Lists how a GGUF is read, and how llama.cpp is asked about it."""

from modelkiln.formats.gguf import comparison, jobs, precision
from modelkiln.formats.inspecting import Inspector, RuntimeInfo

INSPECTOR = Inspector(
    inventory=comparison.inventory,
    stated_quants=precision.stated_quants,
    samples=comparison.samples,
    check_layout=comparison.check_layout,
    check_structure=comparison.check_block_count,
    check_precision=precision.check_precision,
    check_against_source=comparison.check_against_source,
    check_vocabulary=comparison.check_vocabulary,
)
RUNTIME = RuntimeInfo(
    packages=("llama-cpp-python",),
    inspect=jobs.runtime.inspect,
    describe=jobs.runtime.describe_runtime,
    runs_from_disk=True,
)
