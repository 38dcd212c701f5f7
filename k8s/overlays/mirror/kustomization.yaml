# The canary's two models. The second gets a copy of some requests, and its replies are dropped.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../canary

patches:
  - target: {kind: HTTPRoute}
    patch: |
      - {op: remove, path: /spec/rules/0/backendRefs/1}
      - {op: remove, path: /spec/rules/0/backendRefs/0/weight}
      - op: add
        path: /spec/rules/0/filters
        value:
          - type: RequestMirror
            requestMirror:
              backendRef: {name: maskllm-candidate-serve-svc, port: 8000}
              percent: 10
