#!/usr/bin/env bash
# kcat and Kafka's tools write and read records in every codec, and DumpLogSegments reads the broker's files.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

codecs=(none gzip snappy lz4 zstd)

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
        tool ConsoleProducer --topic "java-$codec" --compression-codec "$codec" \
            --reader-property parse.key=true --reader-property key.separator=: <"$work/input" >/dev/null
        expect "ConsoleProducer writes $codec" "$(cat "$work/input")" "$(consume "java-$codec" %k:%s)"
    done
    tool ProducerPerformance --topic load --num-records 20000 --record-size 200 \
        --throughput -1 >"$work/performance.log"
    expect "ProducerPerformance sends every record" 20000 "$(awk 'END { print $1 }' "$work/performance.log")"
    expect "and each is stored once" "$(seq -f '%g 200' 0 19999)" "$(consume load '%o %S')"
    expect "ConsoleConsumer reads a partition" "$(cut -d: -f2 "$work/input")" \
        "$(tool consumer.ConsoleConsumer --topic kcat-zstd --partition 0 \
            --offset earliest --max-messages 500)"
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

seq 500 | sed 's/.*/key-&:value & with enough words, enough words, enough words to compress/' >"$work/input"
start_broker log.segment.bytes=1048576
check_kcat
check_java_clients
stop_broker
check_files
