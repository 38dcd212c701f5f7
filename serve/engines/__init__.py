"""The engines that run the model. Each is imported only when it is chosen."""
