# A copy of the gpu overlay's service, as maskllm-candidate-serve-svc:8000.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../gpu

patches:
  - target: {labelSelector: app.kubernetes.io/component != serve}
    patch: |
      $patch: delete
      kind: any
      metadata: {name: any}
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /metadata/name, value: maskllm-candidate}
      - {op: replace, path: /metadata/labels/app.kubernetes.io~1component, value: candidate}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
      - op: replace
        path: /spec/serveConfigV2
        value: |
          applications:
            - name: maskllm
              import_path: serve.deployment:build
              route_prefix: /
              args:
                model: /data/models/llama-candidate
                served_name: maskllm # the same as the other's, so that any request suits both
                engine: vllm
                device: cuda
                replicas: 1
                max_replicas: 8
