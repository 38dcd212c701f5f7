# Prepares the text, learns a mask and exports the model, on a cluster that lasts as long as the job.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: maskllm-learn
  labels:
    app.kubernetes.io/component: learn
spec:
  entrypoint: python -m ray_jobs run --config demo --data /opt/maskllm/demo.txt --out /data/runs/trial
  backoffLimit: 2 # each retry is a new cluster, which resumes from the newest checkpoint
  shutdownAfterJobFinishes: true # or the GPUs stay held
  rayClusterSpec: {} # copied from cluster.yaml
  # The pod that submits the job and shows its log. The operator's own would be outside the network policy.
  submitterPodTemplate:
    metadata:
      labels:
        app.kubernetes.io/part-of: maskllm
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: maskllm
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
