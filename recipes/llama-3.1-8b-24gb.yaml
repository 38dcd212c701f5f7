# Llama-3.1 8B on one GPU of 24 GB, a block at a time, on 2 million tokens of C4.
# NOT RUN at full size: the memory was measured on a few blocks of its shapes, and the quality not at all.
# `maskllm plan --config llama-3.1-8b-24gb --gpu-memory 24` gives the memory, the disk and the hours.
model: meta-llama/Llama-3.1-8B # gated: accept its licence, and set HF_TOKEN
data: allenai/c4:en
max_tokens: 4000000 # with the held-out splits
recipe: blockwise
seq_len: 2048
steps: 1000 # of each block
batch_size: 4
device: cuda
