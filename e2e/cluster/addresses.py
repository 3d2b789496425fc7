"""The address ranges of a test cluster."""

from ipaddress import IPv4Network

NODES = IPv4Network("10.195.0.0/24")
SERVICES = IPv4Network("10.196.0.0/16")
PODS = IPv4Network("10.197.0.0/16")
CONTROL_PLANE = NODES[1]
MAX_NODES = 16
