"""Starting or joining Ray, finding room on it, and running tasks there."""
