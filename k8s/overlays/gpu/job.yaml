- op: replace
  path: /spec/entrypoint
  value: python -m ray_jobs run --config llama-3.1-8b --out /data/runs/llama

# One pod for each node, so that its GPUs talk over NVLink. The recipe's 8 workers are pods times GPUs.
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: 1}
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: &worker {cpu: "48", memory: 384Gi, nvidia.com/gpu: 8}
    limits: *worker
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
- op: replace
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: &head {cpu: "4", memory: 16Gi}
    limits: *head
