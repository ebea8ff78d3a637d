"""Defines the command `deploy`."""

from typing import Any

import click

import modelkiln
from modelkiln.cli.options import PATH
from modelkiln.cli.publish import plain_http_option
from modelkiln.cli.verb import verb


@verb("deploy")
@click.argument("path", type=PATH)
@click.option("--image", required=True, help="An image of modelkiln, built from its Dockerfile.")
@click.option("--from", "source", required=True, metavar="SRC", help="Where it is published.")
@click.option("--variant", help="Which artifact, if PATH has several.")
@click.option("--server", metavar="modelkiln|ovms|llama-server", help="[default: modelkiln]")
@click.option("--server-image", help="The image of that server. [default: --image]")
@click.option("--name", help="Of the Deployment and Service. [default: from the model's]")
@click.option("--namespace")
@click.option("--replicas", type=int, help="[default: 1]")
@click.option("--cpus", type=int, help="[default: as many as it was proven on, up to 8]")
@click.option("--memory", metavar="SIZE", help="[default: what `fit` counted, and a margin]")
@click.option("--device-resource", help="Such as gpu.intel.com/xe. [default: by format and device]")
@click.option("--device-group", type=int, multiple=True, metavar="GID", help="The render group.")
@click.option("--host", help="The address to listen on; :: for IPv6. [default: 0.0.0.0]")
@click.option("--port", type=int, help="[default: 8000]")
@click.option("--api-key-secret", help="The Secret with `api-key`. [default: NAME-api-key]")
@click.option("--pull-secret", help="The Secret with the credentials for SRC.")
@click.option("--public-key", metavar="FILE", help="Pods require a signature by this key (PEM).")
@plain_http_option
def deploy(**options: Any) -> "modelkiln.Report":
    """Print Kubernetes manifests that pull, verify and serve one artifact.

    SRC is hf://org/repo, oci://host/repo:tag or s3://bucket/prefix.
    """
    return modelkiln.deploy(**options)
