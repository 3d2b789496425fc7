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
      automountServiceAccountToken: false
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
            - name: state
              mountPath: /run/sim-gpu
      volumes:
        - name: device-plugins
          hostPath:
            path: /var/lib/kubelet/device-plugins
        - name: state
          hostPath:
            path: /run/sim-gpu
            type: DirectoryOrCreate
