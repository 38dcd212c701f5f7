"""The HTTP API and its Ray Serve deployment."""
