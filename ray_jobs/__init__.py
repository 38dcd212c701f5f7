"""The command line, and the jobs that it runs on Ray."""

import atexit
import gc

# The command and its workers all import this. At the default, the collector takes a sixth of torch's import.
gc.set_threshold(50_000)
atexit.register(gc.freeze)  # else Python spends seconds on collecting the libraries' objects as it exits
