#!/usr/bin/env bash
# Upgrades a cluster of the last release one node at a time, under load. See --help, and docs/testing.md.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHONPATH=$root/tests exec python3 -B -m chaos.upgrade "$@"
