#!/usr/bin/env bash
# kcat, Java's consumer and DumpLogSegments read logs that the broker has compressed and compacted.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

if [[ $broker == --kafka ]]; then
    echo "skipped: Kafka neither rolls nor removes tombstones while nothing is written"
    exit
fi

codecs=(gzip snappy lz4 zstd)

is_compacted() {
    [[ $(consume "$1" %k:%s) == "$survivors" ]]
}

seq 500 | sed 's/.*/key-&:value & with enough words, enough words, enough words to compress/' >"$work/input"
survivors=$(sed -n 251,499p "$work/input"; head -n 250 "$work/input")
start_broker log.cleaner.backoff.ms=100 log.cleanup.policy=compact log.cleaner.max.compaction.lag.ms=1 \
    log.cleaner.delete.retention.ms=1 group.initial.rebalance.delay.ms=0

# Half of the keys are written twice, and the last is deleted.
for codec in "${codecs[@]}"; do
    tool TopicCommand --create --topic "$codec" --config "compression.type=$codec" >/dev/null
    { cat "$work/input"; head -n 250 "$work/input"; echo key-500:; } | kcat -P -t "$codec" -K: -Z
    wait_for "the compaction of $codec" is_compacted "$codec"
done
expect "ConsoleConsumer reads what is left in each codec" \
    "$(for _ in "${codecs[@]}"; do cut -d: -f2 <<<"$survivors"; done | sort)" \
    "$(tool consumer.ConsoleConsumer --include 'gzip|snappy|lz4|zstd' --from-beginning --max-messages 1996 | sort)"
stop_broker

dump '[gslz]*-0/*.log' --deep-iteration >"$work/dump"
expect "DumpLogSegments finds the same records" 1996 "$(grep -c '^| offset: ' "$work/dump")"
expect "in valid batches" "" "$(grep -e 'isvalid: false' -e Exception "$work/dump")"
for codec in "${codecs[@]}"; do
    expect_match "and in $codec" "compresscodec: $codec " "$(grep '^baseOffset' "$work/dump")"
done
