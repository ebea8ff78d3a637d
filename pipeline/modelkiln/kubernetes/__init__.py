"""Kubernetes manifests for one artifact. `manifests.py` puts the parts together."""
