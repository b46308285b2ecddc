# shellcheck shell=bash
# What the checks in this folder share. Each takes one argument: a spool binary, or --kafka.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
broker=${1:?give a spool binary, or --kafka}
launcher=$root/tests/launcher.py
work=$(mktemp -d)
export KAFKA_OPTS="-XX:TieredStopAtLevel=1 ${KAFKA_OPTS:-}"

clean_up() {
    local status=$? pid
    for pid in "$work"/cluster/node-*/pid; do
        [[ ! -f $pid ]] || kill -KILL "$(cat "$pid")" 2>/dev/null || true
    done
    for pid in $(jobs -p); do
        kill -KILL "$pid" 2>/dev/null || true
    done
    if ((status != 0)); then
        grep -hsv '^SLF4J' "$work"/cluster/node-*/log "$work"/*.log | tail -n 40 >&2 || true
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

# expect_match WHAT REGEX ACTUAL
expect_match() {
    grep -qE -- "$2" <<<"$3" || fail "$1: no line matches $2 in:"$'\n'"$3"
    echo "ok: $1"
}

# wait_for WHAT COMMAND...
wait_for() {
    local deadline=$((SECONDS + 120))
    until "${@:2}"; do
        kill -0 "$broker_pid" 2>/dev/null || fail "the broker exited"
        ((SECONDS < deadline)) || fail "gave up waiting for $1"
        sleep 0.1
    done
}

kafka() {
    timeout 180 "$root/scripts/kafka.sh" "$@" 2>>"$work/tools.log"
}

# tool CLASS [ARG...]
tool() {
    kafka "$1" --bootstrap-server "$address" "${@:2}"
}

# complaint CLASS [ARG...]: all that a tool prints. They differ in where errors go, and in their exit status.
complaint() {
    timeout 180 "$root/scripts/kafka.sh" "$1" --bootstrap-server "$address" "${@:2}" 2>&1 || true
}

kcat() {
    timeout 60 kcat -b "$address" "$@" 2>>"$work/tools.log"
}

# consume TOPIC FORMAT [FLAG...]
consume() {
    kcat -C -e -q -X check.crcs=true -X fetch.wait.max.ms=50 -t "$1" -f "$2\n" "${@:3}"
}

# dump PATTERN [FLAG...]: DumpLogSegments reports most problems on standard error, and still exits with 0.
dump() {
    local files
    files=$(compgen -G "$work/data/$1" | sort | paste -sd,)
    timeout 180 "$root/scripts/kafka.sh" DumpLogSegments --files "$files" "${@:2}" 2>&1 | sed '/^SLF4J/d'
}

kafka_answers() {
    kcat -L -m 1 >/dev/null
}

# launch FILE [SETTING...]: becomes the broker, so run it in the background. The settings are only for spool.
launch() {
    local settings=(spool.cores=2 "${@:2}")
    [[ $broker != --kafka ]] || settings=()
    exec "$launcher" serve "$1" "--broker=$broker" "${settings[@]/#/--override=}"
}

start_kafka() {
    local port controller
    read -r port controller < <("$launcher" ports 2)
    address=127.0.0.1:$port
    printf '%s\n' process.roles=broker,controller controller.listener.names=CONTROLLER \
        "controller.quorum.voters=1@127.0.0.1:$controller" offsets.topic.replication.factor=1 \
        "listeners=PLAINTEXT://$address,CONTROLLER://127.0.0.1:$controller" >>"$work/server.properties"
    launch "$work/server.properties" &>"$work/broker.log" &
    broker_pid=$!
    wait_for "Kafka to start" kafka_answers
}

start_spool() {
    launch "$work/server.properties" listeners=PLAINTEXT://127.0.0.1:0 >"$work/banner" 2>"$work/broker.log" &
    broker_pid=$!
    wait_for "spool to start" grep -qsx ready "$work/banner"
    address=$(awk '/^listening on / { print $3 }' "$work/banner")
}

# start_broker [SETTING...]
start_broker() {
    printf '%s\n' node.id=1 "log.dirs=$work/data" "$@" >"$work/server.properties"
    if [[ $broker == --kafka ]]; then start_kafka; else start_spool; fi
}

# start_cluster [SETTING...]: three nodes, which stop_broker stops. The address is that of node 1.
start_cluster() {
    local port setting flags=(--kafka)
    if [[ $broker != --kafka ]]; then
        flags=(--spool "$broker" --override spool.cores=2)
        setting=$("$launcher" back-end "$broker")
        [[ -z $setting ]] || flags+=(--override "$setting")
    fi
    for setting; do flags+=(--override "$setting"); done
    read -r port _ < <("$launcher" ports 6)
    "$root/scripts/local-cluster.sh" --dir "$work/cluster" --port "$port" "${flags[@]}" &>"$work/broker.log" &
    broker_pid=$!
    wait_for "the cluster to start" grep -qsx ready "$work/broker.log"
    address=$(sed -n 's/^bootstrap servers: \([^,]*\).*/\1/p' "$work/broker.log")
}

stop_broker() {
    kill -TERM "$broker_pid"
    # Java's status names the signal.
    wait "$broker_pid" || [[ $broker == --kafka ]] || fail "spool did not stop cleanly"
}
