# The workflow on plain text, in minutes on two CPU cores. Its model is not fit for use.
model: HuggingFaceTB/SmolLM2-135M
dtype: float32 # most CPUs only imitate bfloat16
seq_len: 256
batch_size: 2
steps: 20
calibration_samples: 32
eval_windows: 12
