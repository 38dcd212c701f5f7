"""Write the demo's text to a file: Python's own language reference, which comes with every Python."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fifth of the text appears under several topics, and a copy in the test split would flatter the result.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    path.write_text("\n\n".join(paragraphs), encoding="utf-8")
