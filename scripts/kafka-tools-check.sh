#!/usr/bin/env bash
# Checks that kcat and Apache Kafka's own tools work against spool, and that Kafka reads spool's files.
#
# Usage: scripts/kafka-tools-check.sh [SPOOL_BINARY | --kafka]    (default: a fresh debug build)
# --kafka runs the same checks against Apache Kafka, to check the checks. Each script in kafka-tools/ takes the same
# argument, and can be run alone. Needs kcat, and what scripts/kafka.sh needs.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if ! command -v kcat >/dev/null; then
    echo "error: kcat is not installed; install the package kcat" >&2
    exit 1
fi
"$root/scripts/kafka.sh" libs >/dev/null
if (($# == 0)); then
    cargo build --locked --quiet --manifest-path "$root/Cargo.toml"
fi
for part in records groups admin compaction transactions cluster; do
    "$root/scripts/kafka-tools/$part.sh" "${1:-${CARGO_TARGET_DIR:-$root/target}/debug/spool}"
done
echo "kcat and Kafka's tools work"
