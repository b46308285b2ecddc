#!/usr/bin/env bash
# Moves clients from Kafka to spool and back with MirrorMaker 2, under load. See --help, and docs/migration.md.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
make --silent -C "$root/tests/clients" python
make --silent -C "$root/tests/applications" mirror
PYTHONPATH=$root/tests exec "$root/target/clients/python/bin/python" -B -m applications.mirror "$@"
