#!/usr/bin/env bash
# Kafka's tools manage topics, settings, offsets and features.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

# Each line of a description, without the fields that differ from run to run or that come with replication.
describe() {
    tool TopicCommand --describe --topic "$1" | sed -E 's/TopicId: [^\t]+//; s/\tElr:.*//' | awk '{ $1 = $1; print }'
}

# settings FLAG...: the key=value of each setting that ConfigCommand describes.
settings() {
    tool ConfigCommand --describe "$@" | awk '/^  / { print $1 }' | sort
}

# accepts TOPIC BYTES: whether the broker takes a record of that size.
accepts() {
    head -c "$2" /dev/zero | tr '\0' x | kcat -P -t "$1" -p 0
}

refuses() {
    : >"$work/tools.log"
    ! accepts "$@" && grep -q 'Message size too large' "$work/tools.log"
}

check_topics() {
    expect "TopicCommand creates a topic" "Created topic orders." \
        "$(tool TopicCommand --create --topic orders --partitions 2 --replication-factor 1 --config retention.ms=86400000)"
    expect_match "but not twice" "Topic 'orders' already exists" "$(complaint TopicCommand --create --topic orders)"
    tool TopicCommand --create --topic plain >/dev/null
    expect "lists the topics" $'orders\nplain' "$(tool TopicCommand --list)"
    tool TopicCommand --alter --topic orders --partitions 3
    describe orders >"$work/description"
    expect_match "adds a partition" \
        '^Topic: orders PartitionCount: 3 ReplicationFactor: 1 Configs: (.*,)?retention.ms=86400000(,|$)' \
        "$(head -n 1 "$work/description")"
    expect "describes the partitions" "$(printf 'Topic: orders Partition: %s Leader: 1 Replicas: 1 Isr: 1\n' 0 1 2)" \
        "$(tail -n +2 "$work/description")"
    expect_match "and takes none away" InvalidPartitionsException \
        "$(complaint TopicCommand --alter --topic orders --partitions 1)"
}

check_offsets() {
    seq 0 9 | kcat -P -t orders -p 0
    seq 0 4 | kcat -P -t orders -p 2
    expect "GetOffsetShell finds the ends" $'orders:0:10\norders:1:0\norders:2:5' "$(tool GetOffsetShell --topic orders)"
    echo '{"version": 1, "partitions": [{"topic": "orders", "partition": 0, "offset": 4}]}' >"$work/delete.json"
    expect_match "DeleteRecordsCommand moves a start" '^partition: orders-0\s+low_watermark: 4$' \
        "$(tool DeleteRecordsCommand --offset-json-file "$work/delete.json")"
    expect "GetOffsetShell finds the starts" $'orders:0:4\norders:1:0\norders:2:0' \
        "$(tool GetOffsetShell --topic orders --time earliest)"
    expect "and a time" $'orders:0:4\norders:2:0' "$(tool GetOffsetShell --topic orders --time 1)"
    expect "and a consumer finds only the rest" "$(seq 4 9)" "$(consume orders %s -p 0)"
}

check_settings() {
    local topic=(--entity-type topics --entity-name orders) node=(--entity-type brokers --entity-name 1)
    expect "ConfigCommand alters a topic" "Completed updating config for topic orders." \
        "$(tool ConfigCommand --alter "${topic[@]}" --add-config max.message.bytes=1000,segment.ms=3600000 \
            --delete-config retention.ms)"
    expect_match "but not to a bad value" 'InvalidConfigurationException.*retention.ms' \
        "$(complaint ConfigCommand --alter "${topic[@]}" --add-config segment.ms=7200000,retention.ms=soon)"
    expect "describes it" $'max.message.bytes=1000\nsegment.ms=3600000' "$(settings "${topic[@]}")"
    wait_for "the topic's limit to apply" refuses orders 2000
    accepts plain 4000 || fail "one topic's limit applies to another"

    expect "alters a broker" "Completed updating config for broker 1." \
        "$(tool ConfigCommand --alter "${node[@]}" --add-config message.max.bytes=3000)"
    expect "describes it" message.max.bytes=3000 "$(settings "${node[@]}")"
    wait_for "the broker's limit to apply" refuses plain 4000
    expect_match "and names the sources of a topic's setting" \
        '^  max.message.bytes=3000 .*\{DYNAMIC_BROKER_CONFIG:message.max.bytes=3000, DEFAULT_CONFIG:message.max.bytes=1048588\}' \
        "$(tool ConfigCommand --describe --all --entity-type topics --entity-name plain)"
}

check_settings_without_effect() {
    local topic=(--entity-type topics --entity-name plain)
    tool ConfigCommand --alter "${topic[@]}" --add-config preallocate=true,local.retention.ms=1000 >/dev/null
    expect_match "ConfigCommand shows that a setting has no effect" \
        '^  preallocate=true .*DEFAULT_CONFIG:spool.no.effect=it does not apply' "$(tool ConfigCommand --describe "${topic[@]}")"
}

check_group_settings() {
    expect "ConfigCommand alters a group" "Completed updating config for group billing." \
        "$(tool ConfigCommand --alter --entity-type groups --entity-name billing --add-config consumer.session.timeout.ms=50000)"
    expect_match "and finds it among the groups" \
        '^  consumer.session.timeout.ms=50000 .*\{DYNAMIC_GROUP_CONFIG:consumer.session.timeout.ms=50000, DEFAULT_CONFIG:group.consumer.session.timeout.ms=45000\}' \
        "$(tool ConfigCommand --describe --entity-type groups)"
}

check_features() {
    expect_match "FeatureCommand describes the features" '^Feature: transaction.version .* FinalizedVersionLevel: 2 ' \
        "$(tool FeatureCommand describe)"
    expect "upgrades one to the level that it has" "group.version was upgraded to 1." \
        "$(tool FeatureCommand upgrade --feature group.version=1)"
    expect "would disable another" "streams.version can be disabled." \
        "$(tool FeatureCommand disable --feature streams.version --dry-run)"
    expect_match "and says why an upgrade is refused" '^Could not upgrade group.version to 99\. .+' \
        "$(complaint FeatureCommand upgrade --feature group.version=99)"
}

check_deletion() {
    tool TopicCommand --delete --topic orders
    expect "TopicCommand deletes a topic" plain "$(tool TopicCommand --list)"
    tool TopicCommand --create --topic orders >/dev/null
    expect "and a new one of its name is empty" orders:0:0 "$(tool GetOffsetShell --topic orders)"
}

start_broker auto.create.topics.enable=false
check_topics
check_offsets
check_settings
[[ $broker == --kafka ]] || check_settings_without_effect
check_group_settings
check_features
check_deletion
stop_broker
