"""Fine-tuning a sparse model with the user's own trainer, without losing its zeros."""
