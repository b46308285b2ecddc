#!/usr/bin/env bash
# Runs real Kafka clients against spool, or against Apache Kafka. See --help, and docs/clients.md.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHONPATH=$root/tests exec python3 -B "$root/tests/clients/matrix/main.py" "$@"
