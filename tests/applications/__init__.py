"""Real applications on three nodes, through kills of both. docs/applications.md is the manual.

The client matrix lends its nodes, its wire format and its way to fail.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "clients" / "matrix"))
