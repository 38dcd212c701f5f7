# Variables that only the service's pods get.
apiVersion: builtin
kind: PatchTransformer
metadata:
  name: service-env
target:
  kind: RayService
patch: |
  # The key is not optional: without it the pods would serve anyone.
  - op: add
    path: &head /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
    value: &key
      name: MASKLLM_API_KEY
      valueFrom:
        secretKeyRef: {name: maskllm-api-key, key: key}
  - op: add
    path: &workers /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
    value: *key
  # HAProxy takes port 8000, and sends requests straight to the replicas.
  - {op: add, path: *head, value: &haproxy {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}}
  - {op: add, path: *workers, value: *haproxy}
  # With these two, errors are in the API's JSON, and long streams outlast a change of replicas.
  - op: add
    path: *head
    value: &edits {name: RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH, value: "serve.haproxy:install"}
  - {op: add, path: *workers, value: *edits}
  - op: add
    path: *head
    value: &errors {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: "serve.proxy:middleware"}
  - {op: add, path: *workers, value: *errors}
