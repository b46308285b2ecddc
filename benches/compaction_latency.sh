#!/usr/bin/env bash
# End-to-end latency at 5,000 records/s on one broker CPU, with and without a large compaction running.
#
# Usage: benches/compaction_latency.sh [SPOOL_BINARY]    (default: target/release/spool)
# Needs two CPUs, kcat, curl, python3, and room for three times the log under target/.
# Environment: RECORDS in the log to compact, of 110 bytes each [10000000]; ROUNDS [5]; DURATION [5s];
# BROKER_CPU [0]; LOAD_CPU [1].
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
spool=${1:-$root/target/release/spool}
records=${RECORDS:-10000000}
mkdir -p "$root/target"
work=$(mktemp -d "$root/target/compaction.XXXXXX")
pid=
trap '[[ -z $pid ]] || kill -KILL "$pid"; rm -rf "$work"' EXIT

# start DIRECTORY CLEANER_ENABLED
start() {
    local setting flags=()
    for setting in listeners=PLAINTEXT://127.0.0.1:0 spool.metrics.listener=127.0.0.1:0 "log.dirs=$1" \
        "log.cleaner.enable=$2" log.cleaner.backoff.ms=100 log.cleanup.policy=compact \
        log.cleaner.min.cleanable.ratio=0 "log.segment.bytes=$((records * 12))"; do
        flags+=(--override "$setting")
    done
    : >"$work/banner"
    env -i PATH="$PATH" taskset -c "${BROKER_CPU:-0}" "$spool" serve "${flags[@]}" >"$work/banner" 2>"$work/spool.log" &
    pid=$!
    until grep -qx ready "$work/banner"; do
        kill -0 "$pid" 2>/dev/null || { pid=; cat "$work/spool.log" >&2; exit 1; }
        sleep 0.05
    done
    address=$(awk '/^listening on / { print $3 }' "$work/banner")
    metrics=$(awk '/^metrics on / { print $3 }' "$work/banner")
}

stop() {
    kill -TERM "$pid"
    wait "$pid"
    pid=
}

# measure ROUND CLEANER_ENABLED: each run gets a fresh copy of the dirty log.
measure() {
    rm -rf "$work/run"
    cp -a "$work/dirty" "$work/run"
    sync -f "$work/run"
    start "$work/run" "$2"
    "$spool" bench end-to-end --rate 5000 --warmup 1s --duration "${DURATION:-5s}" --load-cpus "${LOAD_CPU:-1}" \
        --bootstrap-server "$address" --topic-config cleanup.policy=delete -o "$work/result.json" \
        >"$work/bench.log" 2>&1 || { cat "$work/bench.log" >&2; exit 1; }
    curl --silent --fail --noproxy '*' "http://$metrics/metrics" >"$work/metrics"
    stop
    printf '%5s %10s ' "$1" "$2"
    python3 -c 'import json, sys
latency = json.load(sys.stdin)["latency"]["end_to_end"]
print("%8.0f %8.0f" % (latency["p50_us"], latency["p99_us"]), end=" ")' <"$work/result.json"
    awk '/^spool_cleaner_read_bytes/ { read = $2 } /^spool_cleaner_written_bytes/ { written = $2 }
        /^spool_cleaner_passes/ { passes = $2 }
        END { printf "%8.0f %10.0f%s\n", read / 1e6, written / 1e6, passes ? "  (it ended early: raise RECORDS)" : "" }' \
        "$work/metrics"
}

# Random keys from a third as many, so that most batches are rewritten and a third of the records stay.
start "$work/dirty" false
awk -v records="$records" 'BEGIN { for (n = 0; n < records; n++) printf "%010d:%090d\n", rand() * records / 3, n }' |
    kcat -b "$address" -P -t dirty -K: -X batch.size=16384
stop

printf '%5s %10s %8s %8s %8s %10s\n' round compacting 'p50 us' 'p99 us' 'read MB' 'written MB'
for round in $(seq "${ROUNDS:-5}"); do
    measure "$round" false
    measure "$round" true
done
