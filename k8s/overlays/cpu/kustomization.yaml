# A trial with no GPU, for a cluster of one node such as kind or minikube: the demo, learned and then served.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: maskllm
resources:
  - ../../base
images:
  - {name: maskllm, newTag: cpu}

patches:
  # Pods on one node can share a plain volume, and such clusters seldom offer any other kind.
  - target: {kind: PersistentVolumeClaim}
    patch: |
      - {op: replace, path: /spec/accessModes, value: [ReadWriteOnce]}
      - {op: replace, path: /spec/resources/requests/storage, value: 10Gi}
  - target: {kind: RayJob}
    patch: |
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 1}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: 1}
  - target: {kind: RayService}
    patch: |
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
