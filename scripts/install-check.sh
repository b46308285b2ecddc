#!/usr/bin/env bash
# Installs the last commit from its `cargo package` archive and from its git URL, outside the checkout, and uses
# each binary as an ordinary user. Arguments go to `cargo install`, as --debug does. With CARGO_TARGET_DIR set,
# the builds use what is there.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
broker=
trap '[[ -z $broker ]] || kill -KILL "$broker"; rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$work/target}

die() {
    echo "error: $*" >&2
    exit 1
}

as_user=(env -i "PATH=$PATH")
((EUID != 0)) || as_user=(setpriv --reuid=65534 --regid=65534 --clear-groups "${as_user[@]}")

# try PREFIX MEMLOCK_KIB
try() {
    local spool=$work/$1/bin/spool home=$work/$1-$2 address deadline=$((SECONDS + 60))
    local limits=(prlimit "--memlock=$(($2 * 1024))" --nofile=1024 "${as_user[@]}")
    local limited=("${limits[@]}" "$spool")
    chmod -R a+rX "$1"
    mkdir -m 777 "$home"
    cd "$home"
    "${limited[@]}" tune check >report || die "tune check fails:"$'\n'"$(cat report)"
    "$root/tests/launcher.py" serve --broker "$spool" --wrapper "${limits[*]@Q}" \
        --override listeners=PLAINTEXT://127.0.0.1:0 --override spool.cores=2 &>log &
    broker=$!
    until grep -qsx ready log; do
        if ! kill -0 "$broker" 2>/dev/null || ((SECONDS > deadline)); then die "it did not start: $(cat log)"; fi
        sleep 0.05
    done
    address=--bootstrap-server=$(awk '/^listening on / { print $3 }' log)
    "${limited[@]}" topics create orders --partitions 3 "$address" >/dev/null
    seq 10000 | "${limited[@]}" produce orders "$address"
    timeout 60 "${limited[@]}" consume orders --from-beginning --max-messages 10000 "$address" | sort -n |
        cmp - <(seq 10000) || die "other records were read than written"
    kill -TERM "$broker"
    wait "$broker" || die "it did not stop cleanly: $(cat log)"
    broker=
    cd "$work"
    echo "ok: from the $1, as user $(stat -c %u "$home/spool-data"), with 1,024 descriptors and $2 KiB of locked memory"
}

git clone --quiet "$root" repository
cargo package --quiet --locked --no-verify --manifest-path repository/Cargo.toml --target-dir packaged
tar -xzf packaged/package/spool-*.crate
cargo install --locked --path spool-*/ --root archive "$@"
rm -rf spool-*/
cargo install --locked --git "file://$work/repository" spool --root url "$@"
rm -rf repository

# The kernel's default limit, and none at all.
for prefix in archive url; do
    try "$prefix" 8192
    try "$prefix" 0
done
