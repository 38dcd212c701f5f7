"""How weights and optimizer state are spread over workers."""
