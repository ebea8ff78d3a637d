"""Publishing and pulling. `base` holds the contract; folder, hub, oci and s3 implement it."""

from pipeline.publish.base import Delivery
from pipeline.publish.pulling import pull
from pipeline.publish.sending import check_destination, publish, publish_artifacts
from pipeline.publish.signing import Signer, Verifier

__all__ = [
    "Delivery",
    "Signer",
    "Verifier",
    "check_destination",
    "publish",
    "publish_artifacts",
    "pull",
]
