# shellcheck shell=bash
# Shared by disk-faults.sh and power-cuts.sh, which run tests that mount file systems.

# run_on_real_disks SKIP FILTER...
# Without the permission to mount it fails, or if SKIP is `true` says so and succeeds.
run_on_real_disks() {
    local skip=$1 tool tests
    shift
    if ! unshare --mount true 2>/dev/null || ! losetup --find >/dev/null 2>&1; then
        echo "${0##*/} needs root, mount namespaces and loop devices$($skip && echo '; skipped')" >&2
        "$skip" || return
        echo "${0##*/} (needs root, mount namespaces and loop devices)" >>"${SPOOL_TEST_SKIPPED:-/dev/null}"
        return
    fi
    for tool in mkfs.ext4 mkfs.xfs; do
        command -v "$tool" >/dev/null || { echo "$tool is missing; install e2fsprogs and xfsprogs" >&2 && return 1; }
    done
    tests=$(cargo test --locked --test broker --no-run --message-format json |
        sed -n '/"kind":\["test"\]/s/.*"executable":"\([^"]*\)".*/\1/p')
    # The mounts are the namespace's, so none outlives the run, however it ends.
    RUST_BACKTRACE=0 unshare --mount "$tests" --ignored "$@"
}
