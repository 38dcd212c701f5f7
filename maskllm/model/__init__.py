"""A stock Hugging Face model: loading it, and finding its layers."""
