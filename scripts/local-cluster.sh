#!/usr/bin/env bash
# Runs a cluster of three nodes on loopback, until Ctrl-C or SIGTERM.
set -euo pipefail

usage() {
    cat <<'USAGE'
Usage: scripts/local-cluster.sh [OPTION...]

Runs three nodes, each a broker and a voter, and prints "ready" once all three serve. Ctrl-C stops them.
Node N has DIR/node-N/, with server.properties, data/, log and pid. A second run keeps the settings and the data.

  --dir DIR             [default: ./spool-cluster]
  --port PORT           the first of six ports: three for clients, then three for controllers [default: 9092]
  --spool BINARY        [default: a fresh release build]
  --kafka               run Apache Kafka from the same files, through scripts/kafka.sh
  --override KEY=VALUE  a setting for every node; may be repeated
USAGE
}

die() {
    echo "error: $*" >&2
    exit "${status:-1}"
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
nodes=(1 2 3)
dir=spool-cluster port='' spool='' kafka='' overrides=() pids=()

parse() {
    local status=2
    while (($#)); do
        case $1 in
            -h | --help) usage; exit ;;
            --kafka) kafka=1; shift; continue ;;
            --dir | --port | --spool | --override) [[ -n ${2:-} ]] || die "$1 needs a value; see --help" ;;&
            --dir) dir=$2 ;;
            --port) port=$2 ;;
            --spool) spool=$2 ;;
            --override) overrides+=(--override "$2") ;;
            *) die "$1 is no option; see --help" ;;
        esac
        shift 2
    done
    if [[ -n $port ]] && ! { [[ $port =~ ^[1-9][0-9]{0,4}$ ]] && ((port <= 65530)); }; then
        die "--port takes a number from 1 to 65530, not $port"
    fi
    [[ -z $kafka || -z $spool ]] || die "give --spool or --kafka, not both"
    [[ -z $spool ]] || command -v "$spool" >/dev/null || die "$spool is no program; give spool's binary as --spool"
}

address_of() {
    sed -n 's|^listeners=PLAINTEXT://\([^,]*\).*|\1|p' "$dir/node-$1/server.properties"
}

prepare() {
    local node=$1 first=${port:-9092} file=$dir/node-$1/server.properties
    if [[ -f $file ]]; then
        [[ -z $port || $(address_of "$node") == *:$((port + node - 1)) ]] ||
            die "the cluster in $dir has other ports; leave out --port, or choose another --dir"
        return
    fi
    mkdir -p "$dir/node-$node"
    cat >"$file" <<PROPERTIES
process.roles=broker,controller
node.id=$node
controller.quorum.voters=1@127.0.0.1:$((first + 3)),2@127.0.0.1:$((first + 4)),3@127.0.0.1:$((first + 5))
listeners=PLAINTEXT://127.0.0.1:$((first + node - 1)),CONTROLLER://127.0.0.1:$((first + node + 2))
controller.listener.names=CONTROLLER
log.dirs=$dir/node-$node/data
PROPERTIES
    if [[ -n $kafka ]]; then
        # What spool does with no settings.
        printf '%s\n' default.replication.factor=3 min.insync.replicas=2 >>"$file"
        "$root/scripts/kafka.sh" format "$file" >/dev/null
    fi
}

start() {
    local home=$dir/node-$1
    : >"$home/log"
    "${serve[@]}" "$home/server.properties" "${overrides[@]}" </dev/null &>>"$home/log" 9>&- &
    pids[$1]=$!
    echo $! >"$home/pid"
}

is_running() {
    jobs -pr | grep -x "${pids[$1]}" >/dev/null
}

is_ready() {
    if [[ -n $kafka ]]; then grep -q 'Kafka Server started' "$dir/node-$1/log"; else grep -qx ready "$dir/node-$1/log"; fi
}

await_nodes() {
    local node waiting=1 deadline=$((SECONDS + 180))
    while [[ -n $waiting ]]; do
        waiting=''
        for node in "${nodes[@]}"; do
            is_running "$node" || die "node $node did not start; its log ends:"$'\n'"$(tail -n 5 "$dir/node-$node/log")"
            is_ready "$node" || waiting=$node
        done
        ((SECONDS < deadline)) || die "node $waiting is not ready after 3 minutes; see $dir/node-$waiting/log"
        sleep 0.05
    done
}

# A node that was stopped by hand does not end the others: trying failures is what this cluster is for.
watch_nodes() {
    local node
    while ((${#pids[@]})); do
        sleep 0.2
        for node in "${!pids[@]}"; do
            is_running "$node" && continue
            unset "pids[node]"
            rm -f "$dir/node-$node/pid"
            echo "node $node has exited; to start it again: ${serve[*]@Q} '$dir/node-$node/server.properties'" \
                "${overrides[@]@Q}"
        done
    done 2>/dev/null # Bash has its own, longer, report of a killed job.
    echo "error: every node has exited" >&2
    return 1
}

stop_nodes() {
    local node
    trap '' INT TERM HUP
    for node in "${!pids[@]}"; do
        # A frozen node has to run in order to stop.
        kill -TERM "${pids[node]}" 2>/dev/null && kill -CONT "${pids[node]}" 2>/dev/null
        rm -f "$dir/node-$node/pid"
    done || true
    wait
}

parse "$@"
if [[ -n $kafka ]]; then
    serve=("$root/scripts/kafka.sh" server)
    export KAFKA_OPTS="-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info ${KAFKA_OPTS:-}"
elif [[ -n $spool ]]; then
    serve=("$spool" serve)
else
    cargo build --release --locked --manifest-path "$root/Cargo.toml"
    serve=("${CARGO_TARGET_DIR:-$root/target}/release/spool" serve)
fi
# spool would take these for settings of every node.
[[ -n $kafka ]] || unset CLUSTER_ID "${!KAFKA_@}"

dir=$(realpath -m -- "$dir")
[[ $dir != *[,\\]* ]] || die "log.dirs cannot name $dir; choose a --dir without a comma or a backslash"
mkdir -p "$dir" || die "choose another --dir"
exec 9>"$dir/lock"
flock --nonblock 9 || die "a cluster is running in $dir; stop it, or choose another --dir"

trap stop_nodes EXIT
trap 'exit 0' INT TERM HUP
for node in "${nodes[@]}"; do prepare "$node"; done
# No node is ready before the quorum has formed, which takes all three.
for node in "${nodes[@]}"; do start "$node"; done
await_nodes
for node in "${nodes[@]}"; do
    echo "node $node: $(address_of "$node"), process ${pids[node]}, log $dir/node-$node/log"
done
echo "bootstrap servers: $(for node in "${nodes[@]}"; do address_of "$node"; done | paste -sd,)"
echo ready
watch_nodes
