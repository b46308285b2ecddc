#!/usr/bin/env bash
# TransactionsCommand finds the transactions that dead producers have left open, and ends them.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

# transactions COLUMNS [ARG...]: those columns of the table, without its heading.
transactions() {
    tool TransactionsCommand "${@:2}" | tail -n +2 | tr -d ' ' | cut -f "$1" | tr '\t' ' ' | sort
}

# read_as LEVEL TOPIC
read_as() {
    consume "$2" %s -X "isolation.level=read_$1"
}

has_abandoned() {
    [[ $(read_as uncommitted "$1") == *abandoned* ]]
}

reads_committed() {
    [[ $(read_as committed "$1") == "$2" ]]
}

# abandon NAME: leaves a transaction of that id open at offset 1 of that topic, between two plain records.
abandon() {
    echo before | kcat -P -t "$1"
    mkfifo "$work/$1"
    # Not the function, so that the process id is kcat's own.
    env kcat -b "$address" -P -t "$1" -X "transactional.id=$1" -X transaction.timeout.ms=600000 \
        <"$work/$1" 2>>"$work/tools.log" &
    local producer=$!
    exec 8>"$work/$1"
    # kcat waits for a full buffer of input.
    seq -f 'abandoned-%g' 1000 >&8
    wait_for "a write in $1" has_abandoned "$1"
    kill -KILL "$producer"
    wait "$producer" 2>/dev/null || true
    exec 8>&-
    echo after | kcat -P -t "$1"
}

start_broker transaction.state.log.replication.factor=1 transaction.state.log.min.isr=1 \
    transaction.state.log.num.partitions=3
seq 3 | kcat -P -t finished -X transactional.id=finished
wait_for "kcat's commit" reads_committed finished "$(seq 3)"
abandon first
abandon second
expect "an open transaction holds a reader back" before "$(read_as committed first)"

expect "TransactionsCommand lists" $'finished 1 CompleteCommit\nfirst 1 Ongoing\nsecond 1 Ongoing' \
    "$(transactions 1,2,4 list)"
read -r producer described < <(transactions 3-6,9 describe --transactional-id first)
expect "and describes" "0 Ongoing 600000 first-0" "$described"
expect "and describes producers" "$producer 0 1" \
    "$(transactions 1,2,6 describe-producers --topic first --partition 0)"
expect "and finds that none hangs" Topic \
    "$(tool TransactionsCommand find-hanging --broker-id 1 --max-transaction-timeout 0 | awk '{ print $1 }')"

tool TransactionsCommand abort --topic first --partition 0 --start-offset 1
wait_for "the abort" reads_committed first $'before\nafter'
echo "ok: and aborts in one partition"
tool TransactionsCommand forceTerminateTransaction --transactionalId second
wait_for "the termination" reads_committed second $'before\nafter'
echo "ok: and terminates a transaction"
stop_broker

expect "DumpLogSegments reads the markers" $'COMMIT\nABORT\nABORT' \
    "$(dump '[fs]*-0/*.log' --deep-iteration | sed -n 's/.* endTxnMarker: \(\S*\) .*/\1/p')"
expect_match "and the coordinator's log" 'transactionalId.*second.*' \
    "$(dump '__transaction_state-*/*.log' --transaction-log-decoder)"
