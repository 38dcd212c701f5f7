# Workers of one GPU each, which exist only while a job asks for them.
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 8}
- op: replace
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: &worker {cpu: "4", memory: 48Gi, nvidia.com/gpu: 1}
    limits: *worker
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

# Commands that start no Ray tasks, `export` among them, hold the model in the head's memory.
- op: replace
  path: /spec/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: &head {cpu: "4", memory: 48Gi}
    limits: *head
