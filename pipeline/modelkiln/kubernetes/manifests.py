"""Builds a Deployment whose init container pulls and verifies the artifact, and its Service."""

from typing import Any

from modelkiln.kubernetes.options import DeployOptions, resource_name
from modelkiln.kubernetes.resources import server_resources
from modelkiln.kubernetes.servers import MODELS, Server
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.model.manifest import Manifest

Document = dict[str, Any]

USER = 10001
KEY_ENTRY = "api-key"
_PUBLIC_KEY, _DOCKER_LOGIN = "/etc/modelkiln/signing", "/etc/modelkiln/docker"
_PROBE_SECONDS = 5
# Time for the Service to stop sending requests, before SIGTERM; and to exit, after the drain.
_UNLISTING_SECONDS, _EXIT_SECONDS = 5, 10
_LOCKED_DOWN = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
_PULL_RESOURCES = {"cpu": "1", "memory": "512Mi"}


def names_of(manifest: Manifest, options: DeployOptions) -> tuple[str, str]:
    """Returns the name of the Deployment and Service, and that of the API key's Secret."""
    name = options.name or resource_name(manifest.served_name)
    return name, options.api_key_secret or f"{name}-api-key"


def _literal(words: list[str]) -> list[str]:
    """Escapes a container's arguments, in which Kubernetes would expand $(NAME)."""
    return [word.replace("$", "$$") for word in words]


def _mount(name: str, path: str, writable: bool = False) -> Document:
    return {"name": name, "mountPath": path, "readOnly": not writable}


def _container(name: str, image: str, **fields: Any) -> Document:
    container = {"name": name, "image": image, **fields, "securityContext": _LOCKED_DOWN}
    container["env"].append({"name": "HOME", "value": "/tmp"})
    container["volumeMounts"].append(_mount("tmp", "/tmp", writable=True))
    return {key: value for key, value in container.items() if value}


def _pull(
    manifest: Manifest, options: DeployOptions, source: str, key_map: str | None
) -> tuple[Document, list[Document]]:
    """Builds the init container, and the volumes that only it needs."""
    arguments = ["pull", source, MODELS, "--variant", manifest.served_name]
    arguments += ["--digest", manifest.digest, *(["--plain-http"] if options.plain_http else [])]
    mounts = [_mount("models", MODELS, writable=True)]
    env: list[Document] = []
    secrets: list[Document] = []
    volumes: list[Document] = []
    if key_map:
        arguments += ["--public-key", f"{_PUBLIC_KEY}/key.pub"]
        mounts.append(_mount("public-key", _PUBLIC_KEY))
        volumes.append({"name": "public-key", "configMap": {"name": key_map}})
    if options.pull_secret and source.startswith("oci://"):
        env.append({"name": "DOCKER_CONFIG", "value": _DOCKER_LOGIN})
        mounts.append(_mount("login", _DOCKER_LOGIN))
        items = [{"key": ".dockerconfigjson", "path": "config.json"}]
        volumes.append(
            {"name": "login", "secret": {"secretName": options.pull_secret, "items": items}}
        )
    elif options.pull_secret:
        secrets.append({"secretRef": {"name": options.pull_secret}})
    container = _container(
        "pull",
        options.image,
        command=["modelkiln"],
        args=_literal(arguments),
        env=env,
        envFrom=secrets,
        resources={"requests": _PULL_RESOURCES, "limits": _PULL_RESOURCES},
        volumeMounts=mounts,
    )
    return container, volumes


def _probe(route: str, patience: float) -> Document:
    return {
        "httpGet": {"path": route, "port": "http"},
        "periodSeconds": _PROBE_SECONDS,
        "timeoutSeconds": _PROBE_SECONDS,
        "failureThreshold": int(patience // _PROBE_SECONDS),
    }


def _serve(manifest: Manifest, options: DeployOptions, server: Server) -> Document:
    key = {"secretKeyRef": {"name": names_of(manifest, options)[1], "key": KEY_ENTRY}}
    return _container(
        "server",
        server.image,
        command=server.command,
        args=_literal(server.arguments),
        env=[{"name": server.key_variable, "valueFrom": key}],
        ports=[{"name": "http", "containerPort": options.port}],
        resources=server_resources(manifest, options),
        startupProbe=_probe(server.ready_route, ServerOptions().load_timeout),
        readinessProbe=_probe(server.ready_route, 10),
        livenessProbe=_probe(server.live_route, 60),
        lifecycle={"preStop": {"sleep": {"seconds": _UNLISTING_SECONDS}}},
        volumeMounts=[_mount("models", MODELS)],
    )


def documents(
    manifest: Manifest, options: DeployOptions, server: Server, source: str, public_key: str | None
) -> list[Document]:
    name = names_of(manifest, options)[0]
    selector = {"app.kubernetes.io/name": name}
    labels = selector | {"app.kubernetes.io/managed-by": "modelkiln"}
    facts = {"modelkiln/model": manifest.served_name, "modelkiln/digest": manifest.digest}
    namespace = {"namespace": options.namespace} if options.namespace else {}

    def document(version: str, kind: str, **body: Any) -> Document:
        metadata = {"name": name, **namespace, "labels": labels}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    pull, volumes = _pull(manifest, options, source, name if public_key else None)
    drain = int(ServerOptions().drain_timeout)
    pod = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _UNLISTING_SECONDS + drain + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), USER),
            **({"supplementalGroups": options.device_group} if options.device_group else {}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [pull],
        "containers": [_serve(manifest, options, server)],
        "volumes": [*({"name": each, "emptyDir": {}} for each in ("models", "tmp")), *volumes],
    }
    deployment = {
        "replicas": options.replicas,
        "selector": {"matchLabels": selector},
        "template": {"metadata": {"labels": labels, "annotations": facts}, "spec": pod},
    }
    ports = [{"name": "http", "port": options.port, "targetPort": "http"}]
    return [
        *([document("v1", "ConfigMap", data={"key.pub": public_key})] if public_key else []),
        document("apps/v1", "Deployment", spec=deployment),
        document("v1", "Service", spec={"selector": selector, "ports": ports}),
    ]
