#!/usr/bin/env bash
# Runs each fuzzer of fuzz/ until it has had its CPU time, and fails if one finds something.
#
#   scripts/fuzz.sh [--seconds N] [--no-build] [TARGET]...
#
# It needs cargo-fuzz (`cargo install --locked cargo-fuzz`) and a C++ compiler. The corpora stay in fuzz/corpus.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

seconds=600 build=true targets=()
while (($#)); do
    case $1 in
    --seconds) seconds=$2 && shift ;;
    --no-build) build=false ;;
    *) targets+=("$1") ;;
    esac
    shift
done
((${#targets[@]})) || mapfile -t targets < <(basename --suffix=.rs fuzz/targets/*.rs)

if $build; then
    # The same versions as in the broker. Without a sanitizer, stable Rust will do.
    cp Cargo.lock fuzz/Cargo.lock
    cargo fuzz build --sanitizer none --codegen-units 16
fi

failed=0
for target in "${targets[@]}"; do
    corpus=fuzz/corpus/$target artifacts=fuzz/artifacts/$target
    mkdir -p "$corpus" "$artifacts"
    (
        # Without a sanitizer, only this catches memory that is reserved and never touched.
        ulimit -v $((2 << 20))
        SPOOL_FUZZ_SEEDS=$corpus exec fuzz/target/*/release/"$target" \
            -artifact_prefix="$artifacts/" -print_final_stats=1 "$corpus"
    ) >"$artifacts/log" 2>&1 &
    fuzzer=$!
    trap 'kill "$fuzzer" 2>/dev/null' EXIT
    # libFuzzer's own limit is of wall time, which says little on a busy machine.
    while used=$(ps -o times= -p "$fuzzer") && ((used < seconds)); do
        sleep 1
    done
    kill -USR1 "$fuzzer" 2>/dev/null || true
    if wait "$fuzzer"; then
        runs=$(sed -n 's/^stat::number_of_executed_units: *//p' "$artifacts/log")
        edges=$(grep -o 'cov: [0-9]*' "$artifacts/log" | tail -n 1)
        echo "$target: nothing found in $((used)) s of CPU time, $runs inputs, ${edges#cov: } edges"
    else
        failed=1
        echo "$target: FAILED; see $artifacts/log"
        grep -A 1 -E 'panicked|memory allocation|ERROR: libFuzzer|Test unit written' "$artifacts/log" | cut -c -300
    fi
    trap - EXIT
done
exit "$failed"
