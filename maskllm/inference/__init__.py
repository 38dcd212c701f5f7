"""The one way to get replies from a model: prompts, engines, and what can be checked in a reply."""
