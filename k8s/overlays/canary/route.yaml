apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: maskllm
  labels:
    app.kubernetes.io/part-of: maskllm
    app.kubernetes.io/component: route
spec:
  parentRefs:
    - name: gateway # your Gateway
  rules:
    - backendRefs:
        - {name: maskllm-api-serve-svc, port: 8000, weight: 95}
        - {name: maskllm-candidate-serve-svc, port: 8000, weight: 5}
      timeouts:
        request: 0s # none: a gateway's default would cut long replies short
