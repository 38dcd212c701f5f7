# A standing cluster for `ray job submit`. Its spec is also that of the job's and the service's clusters.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: maskllm
  labels:
    app.kubernetes.io/component: cluster
spec:
  rayVersion: "2.61.0" # the image's
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
    resources:
      requests: {cpu: 100m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # keeps work off the head
      num-gpus: "0" # else it would offer the GPUs of a node that it shares with other pods
    template:
      metadata: &metadata
        labels:
          app.kubernetes.io/part-of: maskllm # what the network policy selects
      spec:
        terminationGracePeriodSeconds: &grace 300 # time for a checkpoint, or for running requests
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        volumes: &volumes
          - name: data
            persistentVolumeClaim: {claimName: maskllm-data}
          - name: shared-memory # for Ray's object store and NCCL; what is used counts toward the memory limit
            emptyDir: {medium: Memory}
        containers:
          - name: ray-head
            image: maskllm
            securityContext: *unprivileged
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: serve, containerPort: 8000}
            resources:
              requests: {cpu: 500m, memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            env: &env
              - {name: HF_HOME, value: /data/huggingface}
              # So that a new pod need not compile kernels again. Only vLLM and maskllm follow the first.
              - {name: XDG_CACHE_HOME, value: /data/cache}
              - {name: FLASHINFER_WORKSPACE_BASE, value: /data/cache/flashinfer}
              - {name: TRITON_CACHE_DIR, value: /data/cache/triton}
              - {name: TORCHINDUCTOR_CACHE_DIR, value: /data/cache/inductor}
              - {name: CUDA_CACHE_PATH, value: /data/cache/cuda}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: maskllm-hub-token, key: token, optional: true}
              # On SIGTERM a node drains for this long, and a run on it writes a checkpoint.
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "280"}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: VLLM_NO_USAGE_STATS, value: "1"}
            volumeMounts: &mounts
              - {name: data, mountPath: /data}
              - {name: shared-memory, mountPath: /dev/shm}
            # Readiness is left to the operator, whose probe of a service's worker also checks Serve's proxy.
            startupProbe: &started
              httpGet: &health {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 120
            livenessProbe: &alive
              httpGet: *health
              periodSeconds: 15
              timeoutSeconds: 10
              failureThreshold: 20 # five minutes: a pod that is merely busy must not lose its run

  workerGroupSpecs:
    - groupName: workers
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata: *metadata
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: *grace
          securityContext: *user
          volumes: *volumes
          containers:
            - name: ray-worker
              image: maskllm
              securityContext: *unprivileged
              ports:
                - {name: serve, containerPort: 8000}
              resources: # Ray counts CPUs and GPUs by the limits
                requests: {cpu: "1", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              env: *env
              volumeMounts: *mounts
              startupProbe: *started
              livenessProbe: *alive
