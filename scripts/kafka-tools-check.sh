#!/usr/bin/env bash
# Checks that kcat and Apache Kafka's own tools work against spool, and that Kafka reads spool's files.
#
# Usage: scripts/kafka-tools-check.sh [SPOOL_BINARY]    (default: a fresh debug build)
# Needs kcat, and what scripts/kafka.sh needs.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
broker_pid=
codecs=(none gzip snappy lz4 zstd)
export KAFKA_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC ${KAFKA_OPTS:-}"

clean_up() {
    local status=$?
    [[ -z $broker_pid ]] || kill -KILL "$broker_pid" 2>/dev/null || true
    if ((status != 0)); then
        grep -hsv '^SLF4J' "$work"/*.log | tail -n 40 >&2 || true
    fi
    rm -rf "$work"
}
trap clean_up EXIT

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# expect WHAT EXPECTED ACTUAL
expect() {
    if [[ $2 != "$3" ]]; then
        diff <(echo "$2") <(echo "$3") | head -n 10 >&2 || true
        fail "$1"
    fi
    echo "ok: $1"
}

kafka() {
    timeout 180 "$root/scripts/kafka.sh" "$@" 2>>"$work/tools.log"
}

kcat() {
    timeout 60 kcat -b "$address" "$@" 2>>"$work/tools.log"
}

# consume TOPIC FORMAT [FLAG...]
consume() {
    kcat -C -e -q -X check.crcs=true -X fetch.wait.max.ms=50 -t "$1" -f "$2\n" "${@:3}"
}

start_broker() {
    local deadline=$((SECONDS + 60))
    "$spool" serve --override listeners=PLAINTEXT://127.0.0.1:0 --override "log.dirs=$work/data" \
        --override spool.cores=2 --override log.segment.bytes=1048576 >"$work/banner" 2>"$work/spool.log" &
    broker_pid=$!
    until grep -qsx ready "$work/banner"; do
        if ! kill -0 "$broker_pid" 2>/dev/null || ((SECONDS > deadline)); then
            fail "spool did not start"
        fi
        sleep 0.05
    done
    address=$(awk '/^listening on / { print $3 }' "$work/banner")
}

check_kcat() {
    local codec
    for codec in "${codecs[@]}"; do
        kcat -P -t "kcat-$codec" -z "$codec" -K: -H origin=kcat -X linger.ms=500 <"$work/input"
        expect "kcat writes and reads $codec" "$(sed 's/$/ origin=kcat/' "$work/input")" \
            "$(consume "kcat-$codec" '%k:%s %h')"
    done
    expect "kcat reads from the end" "$(seq 497 499)" "$(consume kcat-none %o -o -3)"
    expect "kcat looks up a time" "kcat-none [0] offset 0" "$(kcat -Q -t kcat-none:0:1)"
    expect "kcat lists the topics" "${#codecs[@]}" "$(kcat -L | grep -c 'topic "kcat-.*" with 1 partitions')"
}

check_java_clients() {
    local codec
    for codec in "${codecs[@]}"; do
        kafka ConsoleProducer --bootstrap-server "$address" --topic "java-$codec" --compression-codec "$codec" \
            --reader-property parse.key=true --reader-property key.separator=: <"$work/input" >/dev/null
        expect "ConsoleProducer writes $codec" "$(cat "$work/input")" "$(consume "java-$codec" %k:%s)"
    done
    kafka ProducerPerformance --bootstrap-server "$address" --topic load --num-records 20000 --record-size 200 \
        --throughput -1 >"$work/performance.log"
    expect "ProducerPerformance sends every record" 20000 "$(awk 'END { print $1 }' "$work/performance.log")"
    expect "and each is stored once" "$(seq -f '%g 200' 0 19999)" "$(consume load '%o %S')"
    expect "ConsoleConsumer reads a partition" "$(cut -d: -f2 "$work/input")" \
        "$(kafka consumer.ConsoleConsumer --bootstrap-server "$address" --topic kcat-zstd --partition 0 \
            --offset earliest --max-messages 500)"
}

# dump PATTERN [FLAG...]: DumpLogSegments reports most problems on standard error, and still exits with 0.
dump() {
    local files
    files=$(compgen -G "$work/data/$1" | sort | paste -sd,)
    timeout 180 "$root/scripts/kafka.sh" DumpLogSegments --files "$files" "${@:2}" 2>&1 | sed '/^SLF4J/d'
}

check_files() {
    local codec name
    dump '[jkl]*-0/*.log' --deep-iteration >"$work/dump"
    expect "DumpLogSegments finds every record" $((20000 + 2 * 500 * ${#codecs[@]})) \
        "$(grep -c '^| offset: ' "$work/dump")"
    # It reports a gap after offset -1 for each segment but the first, also in files that Kafka wrote.
    expect "and only valid batches, with no gap" "" "$(grep -v -e '^Dumping ' -e '^Log starting offset: ' \
        -e '^| offset: ' -e '^baseOffset: .* isvalid: true$' -e '^Non-consecutive offsets in ' \
        -e '^  -1 is followed by ' "$work/dump")"
    for codec in "${codecs[@]}"; do
        for name in "kcat-$codec" "java-$codec"; do
            awk -v folder="/$name-0/" -v codec="compresscodec: $codec " \
                '/^Dumping/ { here = index($0, folder) } here && index($0, codec) { found = 1 } END { exit !found }' \
                "$work/dump" || fail "$name holds no $codec batch"
        done
    done
    echo "ok: and each codec stored as sent"

    dump 'load-0/*index' >"$work/dump"
    # The last segment may be too short for an index entry.
    expect "DumpLogSegments finds no mismatch in the indexes" "" \
        "$(grep -vE '^(Dumping |offset: [0-9]+ position: |timestamp: [0-9]+ offset: )| is empty.$' "$work/dump")"
    if ! grep -q '^offset: ' "$work/dump" || ! grep -q '^timestamp: ' "$work/dump"; then
        fail "the indexes are empty"
    fi
}

type -P kcat >/dev/null || fail "kcat is not installed; install the package kcat"
"$root/scripts/kafka.sh" libs >/dev/null
if (($# == 0)); then
    cargo build --locked --quiet --manifest-path "$root/Cargo.toml"
fi
spool=${1:-${CARGO_TARGET_DIR:-$root/target}/debug/spool}
seq 500 | sed 's/.*/key-&:value & with enough words, enough words, enough words to compress/' >"$work/input"

start_broker
check_kcat
check_java_clients
kill -TERM "$broker_pid"
wait "$broker_pid" || fail "spool did not stop cleanly"
broker_pid=
check_files
echo "kcat and Kafka's tools work against spool"
