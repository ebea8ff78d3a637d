"""The `modelkiln` command."""

import click

from pipeline.cli import checks, exporting, managing, publishing, serving


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="modelkiln")
def main() -> None:
    """Turn a Hugging Face model into an OpenVINO IR or a GGUF that is proven to serve."""


for command in (
    exporting.export,
    exporting.plan,
    checks.validate,
    checks.smoke,
    serving.serve,
    publishing.publish,
    publishing.pull,
    managing.list_artifacts,
    managing.remove,
    managing.cache,
    managing.doctor,
    managing.prefetch,
):
    main.add_command(command)
