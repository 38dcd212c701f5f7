"""What a run leaves for people to read: report.json, report.html and the model card."""

from maskllm.report.card import model_card
from maskllm.report.generations import PROMPTS, sample_generations
from maskllm.report.run import RunReport

__all__ = ["PROMPTS", "RunReport", "model_card", "sample_generations"]
