apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - storage.yaml
  - network-policy.yaml
  - cluster.yaml
  - job.yaml
  - service.yaml

labels:
  - pairs:
      app.kubernetes.io/part-of: maskllm

patches:
  # A CUDA image sees every GPU of its node by default, even those that other pods were given.
  - target: {kind: RayCluster}
    patch: |
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/env/-
        value: {name: NVIDIA_VISIBLE_DEVICES, value: void}

# The pods are described once, in cluster.yaml. The job and the service each get a copy.
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig]

# Unlike `patches`, these run after the copying.
transformers:
  - service-env.yaml
