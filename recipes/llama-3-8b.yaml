# Llama-3 8B on 8 GPUs of 80 GB, for 2.1 billion tokens of C4, the budget of the MaskLLM paper.
# NOT RUN at full size: the layout is an estimate, and the quality of this recipe was measured only up to 1.7B.
# `maskllm plan --config llama-3-8b --gpus N` gives the memory and the hours for your GPUs.
model: meta-llama/Meta-Llama-3-8B # gated: accept its licence, and set HF_TOKEN on each node
data: allenai/c4:en
max_tokens: 2200000000 # enough that no text repeats
seq_len: 4096
steps: 16000
batch_size: 32
device: cuda
workers: 8
tensor_parallel: 1
cpus_per_worker: 4
wait_for_resources: 1800 # for an autoscaler to bring nodes, or to replace one
