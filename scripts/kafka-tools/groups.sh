#!/usr/bin/env bash
# Kafka's console consumer, its group tool and kcat use groups, and DumpLogSegments decodes what those leave behind.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

groups() {
    tool consumer.group.ConsumerGroupCommand "$@"
}

# columns NAME...: the named columns of the tables that a tool prints, sorted.
columns() {
    # The one heading and the one value that have a space in them.
    sed -E 's/COORDINATOR \(ID\)/COORDINATOR/; s/ +(\([0-9]+\))/\1/' | awk -v names="$*" '
        BEGIN { count = split(names, wanted) }
        $1 == "GROUP" || $1 == "TOPIC" { for (i = 1; i <= NF; i++) at[$i] = i; next }
        NF && wanted[1] in at { for (i = 1; i <= count; i++) printf "%s%s", $at[wanted[i]], i < count ? " " : "\n" }' | sort
}

lines() {
    printf '%s\n' "$@"
}

# produce FIRST LAST: half of these numbers to each of the two partitions.
produce() {
    seq "$1" 2 "$2" | kcat -P -t events -p 0
    seq $(($1 + 1)) 2 "$2" | kcat -P -t events -p 1
}

# read_in_groups WHAT FIRST LAST
read_in_groups() {
    local protocol
    produce "$2" "$3"
    for protocol in classic consumer; do
        expect "ConsoleConsumer $1 with the $protocol protocol" "$(seq "$2" "$3")" \
            "$(tool consumer.ConsoleConsumer --topic events --group "$protocol" --from-beginning \
                --max-messages $(($3 - $2 + 1)) --command-property "group.protocol=$protocol" \
                --command-property enable.metrics.push=false | sort -n)"
    done
    expect "kcat -G $1" "$(seq "$2" "$3")" "$(kcat -G kcat -e -q -X auto.offset.reset=earliest events | sort -n)"
}

# kcat_owns PARTITIONS: whether that pattern is the latest assignment of the kcat in the background.
kcat_owns() {
    grep -s rebalanced "$work/member.log" | tail -n 1 | grep -qE "assigned: $1\$"
}

mixed_is_stable() {
    groups --describe --group mixed --state | columns STATE '#MEMBERS' | grep -qx 'Stable 2'
}

check_mixed_group() {
    local kcat_pid java_pid
    "$(type -P kcat)" -b "$address" -G mixed -X client.id=old -X heartbeat.interval.ms=200 events \
        >/dev/null 2>"$work/member.log" &
    kcat_pid=$!
    wait_for "kcat to own both partitions" kcat_owns 'events \[.\], events \[.\]'
    "$root/scripts/kafka.sh" consumer.ConsoleConsumer --bootstrap-server "$address" --topic events --group mixed \
        --command-property group.protocol=consumer --command-property client.id=new \
        --command-property enable.metrics.push=false &>"$work/java-member.log" &
    java_pid=$!
    wait_for "kcat to give up a partition" kcat_owns 'events \[.\]'
    wait_for "the mixed group to be stable" mixed_is_stable

    expect "ConsumerGroupCommand lists groups with their types and states" \
        "$(lines 'classic Classic Empty' 'consumer Consumer Empty' 'kcat Classic Empty' 'mixed Consumer Stable')" \
        "$(groups --list --type --state | columns GROUP TYPE STATE)"
    expect "describes the state of a mixed group" "$address(1) uniform Stable 2" \
        "$(groups --describe --group mixed --state | columns COORDINATOR ASSIGNMENT-STRATEGY STATE '#MEMBERS')"
    expect "and its members" "$(lines 'new /127.0.0.1 1 true' 'old /127.0.0.1 1 false')" \
        "$(groups --describe --group mixed --members --verbose | columns CLIENT-ID HOST '#PARTITIONS' UPGRADED)"
    expect_match "and cannot delete it" GroupNotEmptyException \
        "$(complaint consumer.group.ConsumerGroupCommand --delete --group mixed)"

    kill -TERM "$java_pid"
    wait "$java_pid" || (($? == 143)) || fail "ConsoleConsumer did not stop cleanly"
    wait_for "kcat to get both partitions back" kcat_owns 'events \[.\], events \[.\]'
    kill -TERM "$kcat_pid"
    wait "$kcat_pid" || fail "kcat did not stop cleanly"
}

check_offsets() {
    produce 17 20
    expect "ConsumerGroupCommand shows the lag" "$(lines {classic,consumer,kcat}' events '{0,1}' 8 10 2')" \
        "$(groups --describe --group classic --group consumer --group kcat |
            columns GROUP TOPIC PARTITION CURRENT-OFFSET LOG-END-OFFSET LAG)"
    expect "resets offsets" "$(lines 'kcat '{0,1}' 5')" \
        "$(groups --reset-offsets --group kcat --topic events --shift-by -3 --execute |
            columns GROUP PARTITION NEW-OFFSET)"
    expect "and the group resumes there" "$(seq 11 20)" "$(kcat -G kcat -e -q events | sort -n)"
    expect "deletes an offset" "events 0 Successful" \
        "$(groups --delete-offsets --group consumer --topic events:0 | columns TOPIC PARTITION STATUS)"
    expect "and keeps the other" "1 8" "$(groups --describe --group consumer | columns PARTITION CURRENT-OFFSET)"
    expect_match "deletes a group" "\('classic'\) was successful" "$(groups --delete --group classic)"
    expect "and lists the rest" "$(lines consumer kcat mixed)" "$(groups --list | sort)"
}

# decoded WHAT TYPE KEY PAYLOAD: some record of that type must match both patterns.
decoded() {
    expect_match "$1" "key: \{\"type\":\"$2\",\"data\":\{$3.* payload: .*$4" "$(cat "$work/dump")"
}

check_files() {
    dump '__consumer_offsets-*/*.log' --offsets-decoder >"$work/dump"
    expect "DumpLogSegments decodes every record of __consumer_offsets" "" \
        "$(grep -vE -e '^(Dumping|Log starting offset:) ' -e '^baseOffset: .* isvalid: true$' \
            -e '^\| offset: .* key: \{"type":"[0-9]+","data":\{.*\}\} payload: (<DELETE>|\{"version":"[0-9]+","data":\{.*\}\})$' \
            "$work/dump")"
    decoded "a commit" 1 '"group":"consumer","topic":"events","partition":1' '"offset":8,'
    decoded "a deleted offset" 1 '"group":"consumer","topic":"events","partition":0' '<DELETE>'
    decoded "a classic group" 2 '"group":"classic"' \
        '"protocol":"range".*"assignedPartitions":\[\{"topic":"events","partitions":\[0,1\]'
    decoded "a deleted group" 2 '"group":"classic"' '<DELETE>'
    decoded "a consumer group's epoch" 3 '"groupId":"consumer"' '"epoch":[1-9]'
    decoded "its member" 5 '"groupId":"consumer"' '"clientId":"console-consumer".*"subscribedTopicNames":\["events"\]'
    decoded "the epoch of its target" 6 '"groupId":"consumer"' '"assignmentEpoch":[1-9]'
    decoded "its member's target" 7 '"groupId":"consumer"' '"partitions":\[(0,1|1,0)\]'
    decoded "its member's assignment" 8 '"groupId":"consumer"' '"assignedPartitions":\[\{[^}]*"partitions":\[(0,1|1,0)\]'
    decoded "a mixed group's classic member" 5 '"groupId":"mixed"' \
        '"clientId":"old".*"classicMemberMetadata":\{.*"name":"range"'
    decoded "its new member" 5 '"groupId":"mixed"' '"clientId":"new"'
    decoded "the end of the classic group that it was" 2 '"group":"mixed"' '<DELETE>'
    decoded "and its own end, when it turned classic again" 3 '"groupId":"mixed"' '<DELETE>'
}

start_broker num.partitions=2 offsets.topic.num.partitions=3 group.initial.rebalance.delay.ms=0 \
    group.consumer.heartbeat.interval.ms=200 group.consumer.min.heartbeat.interval.ms=200
read_in_groups "reads in a group" 1 10
read_in_groups resumes 11 16
check_mixed_group
check_offsets
stop_broker
check_files
