# NVIDIA GPUs of 80 GB: an 8B model is learned on one node of 8, then served on 2 to 8 single GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: maskllm
resources:
  - ../../base
images:
  - {name: maskllm, newName: registry.example.com/maskllm, newTag: cuda}

patches:
  - {path: job.yaml, target: {kind: RayJob}}
  - {path: service.yaml, target: {kind: RayService}}
  - {path: cluster.yaml, target: {kind: RayCluster}}
