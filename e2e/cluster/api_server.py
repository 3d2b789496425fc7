"""A real etcd and kube-apiserver: alone for tests, or as the heart of a full cluster."""

import json
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

from e2e.cluster import addresses
from e2e.cluster.processes import Daemons, flags, run
from e2e.cluster.tools import KUBERNETES_MINOR, KUBERNETES_VERSION, tools

LOOPBACK = "127.0.0.1"


@contextmanager
def api_server(folder: Path) -> Iterator[Path]:
    """Serve on free loopback ports and yield an administrator's kubeconfig. Needs no root.

    No controller runs: pods stay Pending, and nothing is garbage-collected.
    """
    daemons = Daemons(folder / "logs")
    options = {
        "endpoint-reconciler-type": "none",  # an endpoint may not be a loopback address
        "disable-admission-plugins": "ServiceAccount",  # nothing makes the default accounts
    }
    try:
        yield start_api_server(folder.resolve(), daemons, LOOPBACK, options)
    finally:
        daemons.kill()


def start_api_server(
    folder: Path, daemons: Daemons, address: str, options: Mapping[str, object]
) -> Path:
    """Start etcd and the API server, wait until they serve, and return the kubeconfig."""
    port, etcd_port, peer_port = free_port(), free_port(), free_port()
    etcd_url = f"http://{LOOPBACK}:{etcd_port}"
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": f"http://{LOOPBACK}:{peer_port}",
        "unsafe-no-fsync": True,
    }
    daemons.start("etcd", [tools() / "etcd", *flags(etcd)])

    pki = folder / "pki"
    kubeconfig = _make_credentials(folder, pki, f"{address}:{port}")
    server = {
        "etcd-servers": etcd_url,
        "bind-address": address,
        "advertise-address": address,
        "secure-port": port,
        "service-cluster-ip-range": addresses.SERVICES,
        "authorization-mode": "RBAC",
        "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
        "allow-privileged": True,
        **_credential_options(pki),
        **options,
    }
    daemons.start("kube-apiserver", [tools() / "kube-apiserver", *flags(server)])
    trust = ssl.create_default_context(cafile=pki / "ca.crt")
    daemons.wait_for("kube-apiserver", lambda: _is_ready(address, port, trust))
    return kubeconfig


def free_port() -> int:
    """Left in TIME_WAIT, where a server can bind it but nobody else is given it for a minute."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
        with socket.create_connection((LOOPBACK, port)):
            probe.accept()[0].close()
    return port


def _make_credentials(folder: Path, pki: Path, endpoint: str) -> Path:
    version = "kubeadm.k8s.io/v1beta4" if KUBERNETES_MINOR >= 31 else "kubeadm.k8s.io/v1beta3"
    # RSA keys take seconds to make.
    fast_keys: dict[str, object] = {"encryptionAlgorithm": "ECDSA-P256"}
    documents = [
        {
            "apiVersion": version,
            "kind": "InitConfiguration",
            # Only a name in the certificate here; kubeadm refuses a loopback address.
            "localAPIEndpoint": {"advertiseAddress": str(addresses.CONTROL_PLANE)},
            "nodeRegistration": {"name": "control-plane", "criSocket": "unix:///unused"},
        },
        {
            "apiVersion": version,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": KUBERNETES_VERSION,
            "controlPlaneEndpoint": endpoint,
            "certificatesDir": str(pki),
            **(fast_keys if KUBERNETES_MINOR >= 31 else {}),
            "networking": {"serviceSubnet": str(addresses.SERVICES)},
        },
    ]
    config = folder / "kubeadm.yaml"
    config.write_text("\n---\n".join(map(json.dumps, documents)))
    phase = (tools() / "kubeadm", "init", "phase")
    run(*phase, "certs", "all", "--config", config)
    run(*phase, "kubeconfig", "super-admin", "--config", config, "--kubeconfig-dir", folder)
    return (folder / "super-admin.conf").rename(folder / "kubeconfig")


def _credential_options(pki: Path) -> dict[str, object]:
    return {
        "tls-cert-file": pki / "apiserver.crt",
        "tls-private-key-file": pki / "apiserver.key",
        "client-ca-file": pki / "ca.crt",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": pki / "sa.pub",
        "service-account-signing-key-file": pki / "sa.key",
        "kubelet-client-certificate": pki / "apiserver-kubelet-client.crt",
        "kubelet-client-key": pki / "apiserver-kubelet-client.key",
        # API aggregation, which the custom metrics API needs.
        "proxy-client-cert-file": pki / "front-proxy-client.crt",
        "proxy-client-key-file": pki / "front-proxy-client.key",
        "requestheader-client-ca-file": pki / "front-proxy-ca.crt",
        "requestheader-allowed-names": "front-proxy-client",
        "requestheader-username-headers": "X-Remote-User",
        "requestheader-group-headers": "X-Remote-Group",
        "requestheader-extra-headers-prefix": "X-Remote-Extra-",
    }


def _is_ready(address: str, port: int, trust: ssl.SSLContext) -> bool:
    try:
        with closing(HTTPSConnection(address, port, timeout=5, context=trust)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == HTTPStatus.OK
    except (OSError, HTTPException):
        return False
