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
  # Ray's own proxy then refuses requests in the API's JSON, not in plain text.
  - op: add
    path: *head
    value: &errors {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: "serve.proxy:middleware"}
  - {op: add, path: *workers, value: *errors}
  # At Ray's 700, the garbage collector takes a tenth of the proxy's time.
  - {op: add, path: *head, value: &collector {name: RAY_SERVE_PROXY_GC_THRESHOLD, value: "50000"}}
  - {op: add, path: *workers, value: *collector}
