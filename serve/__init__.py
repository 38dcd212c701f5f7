"""The HTTP API and its Ray Serve deployment. vLLM imports this package too, so nothing is imported here."""
