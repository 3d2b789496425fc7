# What the node agent needs to see GPUs without taking one, by the value of nodeAgent.preset.
# It runs on nodes that have any of `nodeLabels`.
gpu-operator:
  runtimeClassName: nvidia
  nodeLabels: &operator [nvidia.com/gpu.present]
gpu-operator-nri:
  podAnnotations:
    nvidia.cdi.k8s.io/container.node-agent: management.nvidia.com/gpu=all
  nodeLabels: *operator
# The driver is a folder of the node, and only a privileged container has the devices.
gke:
  isPrivileged: true
  driverFolder: /home/kubernetes/bin/nvidia
  nodeLabels: [cloud.google.com/gke-accelerator]
# Bottlerocket ignores NVIDIA_VISIBLE_DEVICES in any other. A managed node group has no GPU label.
eks:
  isPrivileged: true
k3s:
  runtimeClassName: nvidia
# SELinux keeps any other from the kubelet's socket.
openshift:
  isPrivileged: true
  runtimeClassName: nvidia
  nodeLabels: *operator
