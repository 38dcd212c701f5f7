# `make demo`: a toy task, from its log to a decision, on two CPU cores. scripts/demo_task.py makes the inputs.
model: runs/toy-task/dense
data: runs/toy-task/log.jsonl
format: packed-fp8-dynamic
dtype: float32 # most CPUs only imitate bfloat16
seq_len: 128
batch_size: 2
steps: 20
calibration_samples: 32
eval_windows: 8
