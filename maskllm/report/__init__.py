"""What a run leaves for people to read: report.json, report.html and the model card."""

from maskllm.report.card import model_card
from maskllm.report.page import save_report
from maskllm.report.run import RunReport

__all__ = ["RunReport", "model_card", "save_report"]
