#!/usr/bin/env bash
# Runs Kafka Streams, Kafka Connect and Flink on three nodes, through kills. See --help, and docs/applications.md.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
make --silent -C "$root/tests/clients" python
PYTHONPATH=$root/tests exec "$root/target/clients/python/bin/python" -B -m applications "$@"
