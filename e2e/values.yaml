# The chart's values in the local cluster. The images are passed with --set.
image:
  pullPolicy: Never
operator:
  resources:
    requests: {cpu: 10m}
# Dozens of pods share two cores.
sidecar:
  resources:
    requests: {cpu: 5m}
nodeAgent:
  enabled: true
  # What NVIDIA's container runtime would do on a real node: bring in the driver's library.
  env:
    - {name: LD_LIBRARY_PATH, value: /run/sim-gpu/lib}
  extraVolumes:
    - {name: sim-gpu, hostPath: {path: /run/sim-gpu}}
  extraVolumeMounts:
    - {name: sim-gpu, mountPath: /run/sim-gpu, readOnly: true}
metricsApi:
  enabled: true
leakTaint:
  enabled: true
  maxNodes: 1
