#!/usr/bin/env bash
# Kafka's tools describe a cluster of three nodes, move its replicas and elect its leaders.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

reassign() {
    tool reassign.ReassignPartitionsCommand "$@"
}

# placement TOPIC: each partition's leader and replicas, and how many are in sync. kcat is quicker than a JVM.
placement() {
    kcat -L -t "$1" | sed -nE 's/^ *partition [0-9]+, leader (\S+), replicas: (\S+), isrs: ([0-9,]*[0-9]).*/\1 \2 \3/p' |
        awk '{ print $1, $2, split($3, isr, ",") }'
}

is_placed() {
    [[ $(placement "$1") == "$2" ]]
}

# plan FILE TOPIC REPLICAS
plan() {
    echo "{\"version\": 1, \"partitions\": [{\"topic\": \"$2\", \"partition\": 0, \"replicas\": [$3]}]}" >"$work/$1"
}

check_descriptions() {
    tool TopicCommand --create --topic orders --replica-assignment 1:2:3,2:3:1 >/dev/null
    wait_for "the topic" is_placed orders $'1 1,2,3 3\n2 2,3,1 3'
    expect "TopicCommand describes leaders and replicas" \
        $'Partition: 0 Leader: 1 Replicas: 1,2,3 Isr: 1,2,3\nPartition: 1 Leader: 2 Replicas: 2,3,1 Isr: 2,3,1' \
        "$(tool TopicCommand --describe --topic orders | grep -o 'Partition: .*Isr: \S*' | tr '\t' ' ')"

    local id status
    id=$(kafka ClusterTool cluster-id --bootstrap-server "$address")
    expect_match "ClusterTool gives the cluster's id" '^Cluster ID: [-_0-9a-zA-Z]{22}$' "$id"
    status=$(tool MetadataQuorumCommand describe --status)
    expect_match "MetadataQuorumCommand gives the same" "^ClusterId: +${id##* }$" "$status"
    expect_match "and the voters" '^CurrentVoters: .*"id": 1,.*"id": 2,.*"id": 3,.*CONTROLLER://127.0.0.1:' "$status"
    expect "and their roles" $'Follower\nFollower\nLeader' \
        "$(tool MetadataQuorumCommand describe --replication | awk 'NR > 1 { print $NF }' | sort)"
}

check_reassignment() {
    local generated
    tool TopicCommand --create --topic logs --replica-assignment 1 --config min.insync.replicas=1 >/dev/null
    wait_for "the topic" is_placed logs "1 1 1"
    seq -f %01000.0f 8000 | kcat -P -t logs -X batch.size=20000
    echo '{"version": 1, "topics": [{"topic": "logs"}]}' >"$work/topics.json"
    generated=$(reassign --generate --topics-to-move-json-file "$work/topics.json" --broker-list 2 | tail -n 1)
    expect_match "ReassignPartitionsCommand generates a plan" '"topic":"logs","partition":0,"replicas":\[2\]' "$generated"
    echo "$generated" >"$work/plan.json"

    local file=(--reassignment-json-file "$work/plan.json")
    expect_match "starts it under a throttle" 'Successfully started partition reassignment for logs-0' \
        "$(reassign --execute "${file[@]}" --throttle 1000)"
    expect_match "which holds it back" 'Reassignment of partition logs-0 is still in progress' \
        "$(reassign --verify "${file[@]}")"
    expect_match "lists it" '^logs-0: replicas: 2,1. adding: 2. removing: 1.$' "$(reassign --list)"
    expect_match "cancels it" 'Successfully cancelled partition reassignment for: logs-0' "$(reassign --cancel "${file[@]}")"
    wait_for "the old replicas" is_placed logs "1 1 1"

    reassign --execute "${file[@]}" --throttle 100000000 >/dev/null
    wait_for "the move" is_placed logs "2 2 1"
    expect_match "verifies it when it is done" 'Clearing topic-level throttles on topic logs' "$(reassign --verify "${file[@]}")"
    expect "and the records have moved" "$(seq -f %01000.0f 8000 | cksum)" "$(consume logs %s | cksum)"
}

check_election() {
    plan reorder.json orders 3,1,2
    reassign --execute --reassignment-json-file "$work/reorder.json" >/dev/null
    wait_for "the new order" is_placed orders $'1 3,1,2 3\n2 2,3,1 3'
    expect "LeaderElectionCommand elects where that is needed" \
        "Successfully completed leader election (PREFERRED) for partitions orders-0" \
        "$(tool LeaderElectionCommand --election-type preferred --all-topic-partitions)"
    wait_for "the preferred leader" is_placed orders $'3 3,1,2 3\n2 2,3,1 3'
}

check_outage() {
    kill -TERM "$(cat "$work/cluster/node-3/pid")"
    wait_for "the failover" is_placed orders $'1 3,1,2 2\n2 2,3,1 2'
    expect "TopicCommand finds the under-replicated partitions" 2 \
        "$(tool TopicCommand --describe --under-replicated-partitions | grep -c 'Topic: orders')"
    expect_match "ClusterTool lists the fenced broker" '^3 +127.0.0.1 .* fenced ' \
        "$(kafka ClusterTool list-endpoints --bootstrap-server "$address" --include-fenced-brokers)"
    expect "and unregisters it" "Broker 3 is no longer registered." \
        "$(kafka ClusterTool unregister --bootstrap-server "$address" --id 3)"
}

start_cluster auto.leader.rebalance.enable=false auto.create.topics.enable=false
check_descriptions
check_reassignment
check_election
check_outage
stop_broker
