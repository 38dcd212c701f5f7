# `make demo`: the whole road in minutes, on two CPU cores. So short a run fits only its own text.
model: HuggingFaceTB/SmolLM2-135M
dtype: float32 # most CPUs only imitate bfloat16
seq_len: 256
batch_size: 2
steps: 20
calibration_samples: 32
eval_windows: 12
