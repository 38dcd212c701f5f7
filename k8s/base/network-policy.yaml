# Ray's dashboard and jobs port (8265) runs any code that it is sent, so only the model's API is open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: maskllm
  labels:
    app.kubernetes.io/component: shared
spec:
  podSelector:
    matchLabels: &ours
      app.kubernetes.io/part-of: maskllm
  policyTypes: [Ingress]
  ingress:
    # Ray and NCCL talk between our own pods, on ports that they choose.
    - from:
        - podSelector:
            matchLabels: *ours
    # The operator watches jobs and deploys the Serve application.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: ray-system
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
    # The model's API, which checks its own key.
    - ports:
        - port: 8000
