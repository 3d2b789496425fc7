"""The names of the cluster's first two nodes, which depend on how it was started."""

import subprocess

from e2e.harness.kubectl import require_test_cluster

_COMMAND = ("kubectl", "get", "nodes", "--output=jsonpath={.items[*].metadata.name}")

require_test_cluster()
NODE_1, NODE_2, *_ = subprocess.check_output(_COMMAND, text=True).split()
