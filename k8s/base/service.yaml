# Serves the job's model as maskllm-api-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: maskllm-api
  labels:
    app.kubernetes.io/component: serve
spec:
  upgradeStrategy:
    type: NewCluster # traffic moves to a second cluster once that one is healthy
  rayClusterDeletionDelaySeconds: 120 # the old one finishes its requests
  excludeHeadPodFromServeSvc: true
  rayClusterConfig: {} # copied from cluster.yaml
  # `args` are the options of `maskllm serve`.
  serveConfigV2: |
    applications:
      - name: maskllm
        import_path: serve.deployment:build
        route_prefix: /
        args:
          model: /data/runs/trial/model
          served_name: maskllm
          engine: transformers
          device: cpu
          replicas: 1
          max_replicas: 2
