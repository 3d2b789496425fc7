"""The names of the cluster's first two nodes, which depend on how it was started."""

import subprocess

_COMMAND = ("kubectl", "get", "nodes", "--output=jsonpath={.items[*].metadata.name}")

NODE_1, NODE_2, *_ = subprocess.check_output(_COMMAND, text=True).split()
