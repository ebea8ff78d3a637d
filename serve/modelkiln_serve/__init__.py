"""The OpenAI-compatible server, and the types of the files that it reads. Internal."""

import os

# OpenVINO's tools report usage unless this is set before they are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
