# Puts minimal.yaml behind a Gateway named `public`. Needs the Gateway API.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: qwen
spec:
  parentRefs:
    - name: public
  hostnames: [qwen.example.com]
  rules:
    # Not /, which would also publish /metrics.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: qwen, port: 8000}
      # It must cover the longest reply, and a wake-up from zero. Many gateways default to
      # seconds. A gateway's own idle timeout, which this does not set, must cover them too.
      timeouts:
        request: 30m
