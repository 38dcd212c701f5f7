"""What a run leaves for people to read: report.json, report.html and the model card."""
