"""Files, object stores and terminal output."""
