# Qwen3-30B-A3B on one GPU of 80 GB, a block at a time, on 8 million tokens that the model writes itself.
# NOT RUN at full size: the memory was measured on a few blocks of its shapes, and the quality not at all.
# `maskllm plan --config qwen3-30b-a3b` gives the memory, the disk and the hours. Add --data for your own task.
model: Qwen/Qwen3-30B-A3B
recipe: blockwise
seq_len: 2048
steps: 1000 # of each block
batch_size: 8
block_windows: 4096 # an expert meets only one token in 16
device: cuda
