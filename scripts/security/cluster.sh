#!/usr/bin/env bash
# Three nodes with every listener secured. A client with the fewest ACLs has a transaction open when its leader is killed.
set -euo pipefail
# shellcheck source=scripts/security/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

[[ $broker != --kafka ]] || fail "this check is only for spool"
nodes=(1 2 3)

# write_settings NODE BROKERS CONTROLLERS: the last two are the protocols between them.
write_settings() {
    local listener own="username=\"node\" password=\"$password\""
    cat <<PROPERTIES
process.roles=broker,controller
node.id=$1
log.dirs=$work/cluster/node-$1/data
controller.quorum.voters=1@127.0.0.1:${ports[6]},2@127.0.0.1:${ports[7]},3@127.0.0.1:${ports[8]}
listeners=CLIENTS://127.0.0.1:${ports[$1 - 1]},BROKERS://127.0.0.1:${ports[$1 + 2]},CONTROLLER://127.0.0.1:${ports[$1 + 5]}
listener.security.protocol.map=CLIENTS:SASL_SSL,BROKERS:$2,CONTROLLER:$3
controller.listener.names=CONTROLLER
inter.broker.listener.name=BROKERS
ssl.keystore.location=$keys/node-$1.pem
ssl.truststore.location=$keys/ours.crt
sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.clients.scram-sha-512.sasl.jaas.config=$(jaas SCRAM "user_admin=\"$password\"")
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:admin;User:node;User:CN=node-1;User:CN=node-2;User:CN=node-3
default.replication.factor=3
min.insync.replicas=2
auto.leader.rebalance.enable=false
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=3
transaction.state.log.num.partitions=3
PROPERTIES
    for listener in "brokers:$2" "controller:$3"; do
        if [[ $listener == *:SSL ]]; then
            echo "listener.name.${listener%:*}.ssl.client.auth=required"
        else
            echo "listener.name.${listener%:*}.scram-sha-512.sasl.jaas.config=$(jaas SCRAM "$own")"
        fi
    done
}

start_node() {
    local home=$work/cluster/node-$1
    : >"$home/banner"
    launch "$home/server.properties" >"$home/banner" 2>>"$home/log" &
    broker_pid=$!
    echo $! >"$home/pid"
}

# stop_node NODE SIGNAL
stop_node() {
    local pid
    pid=$(cat "$work/cluster/node-$1/pid")
    kill "-$2" "$pid"
    wait "$pid" 2>/dev/null || [[ $2 == KILL ]] || fail "node $1 did not stop cleanly"
    rm "$work/cluster/node-$1/pid"
}

# column TOPIC HEADING: of the topic's one partition.
column() {
    admin topics describe "$1" --json 2>>"$work/tools.log" |
        python3 -c 'import json, sys; print(json.load(sys.stdin)[0]["partitions"][0][sys.argv[1]])' "$2" 2>/dev/null
}

is_in_sync() {
    [[ $(column "$1" isr) == \[?,\ ?,\ ?\] ]]
}

has_equal_logs() {
    [[ $(for node in "${nodes[@]}"; do cat "$work/cluster/node-$node/data/$1-0"/*.log | cksum; done | uniq | wc -l) == 1 ]]
}

# Each broker hears of a change in its own time. The ACL that is asked about was made last.
knows_user() {
    properties spool "${sasl[@]}" login:SCRAM-SHA-512:app >"$work/app.properties"
    [[ $("$spool" topics list -b "127.0.0.1:${ports[$1 - 1]}" --command-config "$work/app.properties" 2>>"$work/tools.log") == "$2" ]]
}

# check CLIENT BROKERS CONTROLLERS
check() {
    local client=$1 topic=t-$1-app node leader running
    read -ra ports < <("$launcher" ports 9)
    sasl=("bootstrap.servers=127.0.0.1:${ports[0]},127.0.0.1:${ports[1]},127.0.0.1:${ports[2]}" security.protocol=SASL_SSL trust:ours)
    properties spool "${sasl[@]}" login:SCRAM-SHA-512:admin >"$work/admin.properties"
    rm -rf "$work/cluster"
    for node in "${nodes[@]}"; do
        mkdir -p "$work/cluster/node-$node"
        write_settings "$node" "$2" "$3" >"$work/cluster/node-$node/server.properties"
        start_node "$node"
    done
    for node in "${nodes[@]}"; do
        wait_for "node $node" grep -qx ready "$work/cluster/node-$node/banner"
    done
    echo "ok: a cluster forms with $2 between brokers and $3 for the quorum"

    admin topics create "$topic" >/dev/null
    admin users create app <<<"$password" >/dev/null
    admin acls add --allow-principal User:app --operation Write --transactional-id app >/dev/null
    admin acls add --allow-principal User:app --operation Read --group "g-$client-app" >/dev/null
    admin acls add --allow-principal User:app --operation Read,Write --topic "$topic" >/dev/null
    for node in "${nodes[@]}"; do
        wait_for "node $node to know the user" knows_user "$node" "$topic"
    done
    prepare "$client" app "${sasl[@]}" login:SCRAM-SHA-512:app transactional.id=app test.records=2000 "test.gate=$work/gate"
    : >"$work/outcome"
    attempt "$client" app >"$work/outcome" &
    running=$!
    wait_for "half of the transaction" test -f "$work/gate" -o -s "$work/outcome"
    [[ -f $work/gate ]] || fail "$client cannot begin: $(cat "$work/outcome")"
    leader=$(column "$topic" leader)
    stop_node "$leader" KILL
    rm "$work/gate"
    wait "$running" || true
    expect_match "$client commits across kill -9 of the leader, and reads each record once" ^ok "$(cat "$work/outcome")"

    start_node "$leader"
    wait_for "the killed node to catch up" is_in_sync "$topic"
    wait_for "equal logs" has_equal_logs "$topic"
    echo "ok: the killed node returns, and all three have the same log"
    for node in "${nodes[@]}"; do
        stop_node "$node" TERM
    done
    expect "no log or file of a node has a password" "" "$(grep -rl s3cret "$work"/cluster/node-*/{log,banner,data} || true)"
}

authority ours
for node in "${nodes[@]}"; do
    certificate "node-$node" ours ec "/CN=node-$node"
done
check java SSL SASL_SSL
check librdkafka SASL_SSL SSL
