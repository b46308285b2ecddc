#!/usr/bin/env bash
# Runs three spool nodes and real clients through seeded faults. See --help, and docs/testing.md.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHONPATH=$root/tests exec python3 -B -m chaos "$@"
