from typing import Any

Workbench = Any
