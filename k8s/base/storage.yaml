# Every pod mounts this at /data: text, token stores, checkpoints, models and the hub's cache.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: maskllm-data
  labels:
    app.kubernetes.io/component: shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 500Gi
