"""The command line, and the jobs that it runs on Ray."""

import gc

# The command and its workers all import this. At the default, the collector takes a sixth of torch's import.
gc.set_threshold(50_000)
