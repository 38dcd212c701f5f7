"""From the sources that a user names to documents."""
