apiVersion: v1
kind: ServiceAccount
metadata: {name: sim-gpu-plugin, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sim-gpu-plugin}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sim-gpu-plugin}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sim-gpu-plugin}
subjects:
  - {kind: ServiceAccount, name: sim-gpu-plugin, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sim-gpu-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sim-gpu-plugin
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sim-gpu-plugin
    spec:
      serviceAccountName: sim-gpu-plugin
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 5
      tolerations:
        - operator: Exists
      containers:
        - name: plugin
          image: SIM_IMAGE
          imagePullPolicy: IfNotPresent
          command: [python3, -m, e2e.sim.gpu.plugin]
          args:
            - --node=$(NODE_NAME)
            - --count=$(SIM_GPU_COUNT)
            - --claimable=8
            - --library=/opt/sim/libnvidia-ml.so.1
          workingDir: /opt/sim
          env:
            - name: SIM_GPU_COUNT
              value: "16"
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          volumeMounts:
            - name: device-plugins
              mountPath: /var/lib/kubelet/device-plugins
            - name: registry
              mountPath: /var/lib/kubelet/plugins_registry
            - name: cdi
              mountPath: /var/run/cdi
            - name: state
              mountPath: /run/sim-gpu
      volumes:
        - name: device-plugins
          hostPath:
            path: /var/lib/kubelet/device-plugins
        - name: registry
          hostPath:
            path: /var/lib/kubelet/plugins_registry
        - name: cdi
          hostPath:
            path: /run/cdi
            type: DirectoryOrCreate
        - name: state
          hostPath:
            path: /run/sim-gpu
            type: DirectoryOrCreate
