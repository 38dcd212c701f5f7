"""Fine-tuning a sparse model with the user's own trainer, without losing its zeros."""

from maskllm.finetuning.zeros import after_training, keep_sparse, plain_model

__all__ = ["after_training", "keep_sparse", "plain_model"]
