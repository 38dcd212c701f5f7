- op: replace
  path: /spec/serveConfigV2
  value: |
    applications:
      - name: maskllm
        import_path: serve.deployment:build
        route_prefix: /
        args:
          model: /data/models/llama-packed
          served_name: maskllm
          engine: vllm
          device: cuda
          replicas: 2
          max_replicas: 8

# One pod for each replica, and one more in which a new model starts.
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 2}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 9}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: &worker {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
    limits: *worker
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
