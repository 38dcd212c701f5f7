# The gpu overlay with a second model, which answers a fixed share of the requests.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: maskllm
resources:
  - ../gpu
  - candidate
  - route.yaml
