"""Three real brokers and real clients under seeded faults. docs/testing.md is the manual.

The client matrix lends its line protocol, its wire format and its way to fail and wait.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "clients" / "matrix"))
