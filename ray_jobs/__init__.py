"""The command line, and the jobs that it runs on Ray."""
