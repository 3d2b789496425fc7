"""The configuration files of a node's containerd and kubelet."""

import json
import shutil
import sys
from pathlib import Path

from e2e.cluster import addresses
from e2e.cluster.cache import STATE
from e2e.cluster.native import cdi
from e2e.cluster.native.node import Node
from e2e.cluster.native.packages import CNI_PLUGINS
from e2e.cluster.tools import KUBERNETES_MINOR


def write_containerd_config(node: Node, pause_image: str) -> Path:
    network = {
        "cniVersion": "0.4.0",
        "name": "pods",
        "plugins": [
            {
                "type": "ptp",
                "ipam": {
                    "type": "host-local",
                    "subnet": str(node.pods),
                    "routes": [{"dst": "0.0.0.0/0"}],
                },
            }
        ],
    }
    networks = node.folder / "cni"
    networks.mkdir()
    (networks / "pods.conflist").write_text(json.dumps(network))
    config = node.folder / "containerd.toml"
    config.write_text(f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]  # it would write to the host's /opt

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
restrict_oom_score_adj = true  # root may lack CAP_SYS_RESOURCE
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{CNI_PLUGINS}", conf_dir = "{networks}" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{_write_runtime(node)}" }}
""")
    return config


def _write_runtime(node: Node) -> Path:
    """runc, after what a newer containerd would do for CDI. Python starts only if there is any."""
    shutil.copy(cdi.__file__, node.folder)
    (runtime := node.folder / "runtime").write_text(f"""\
#!/bin/sh
case " $* " in *" create "*)
  set -e
  if [ -n "$(ls {cdi.FOLDER} 2>/dev/null)" ]; then
    "{sys.executable}" -IS "{node.folder}/cdi.py" "$@"
  fi
esac
exec runc "$@"
""")
    runtime.chmod(0o755)
    return runtime


def write_kubelet_config(node: Node, cgroup: str) -> Path:
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(STATE / "pki/ca.crt")}},
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": cgroup,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        **({"failCgroupV1": False} if KUBERNETES_MINOR >= 31 else {}),
        "clusterDNS": [str(addresses.CONTROL_PLANE)],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "nodeStatusUpdateFrequency": "2s",  # new GPUs show sooner
        # The disk is the host's and may be nearly full, and a deleted image cannot be pulled.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    config = node.folder / "kubelet.json"
    config.write_text(json.dumps(settings))
    return config
