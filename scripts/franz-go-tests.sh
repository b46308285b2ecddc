#!/usr/bin/env bash
# Runs franz-go's own tests, those of its pkg/kgo, against three nodes. docs/clients.md has the results.
#
# Usage: scripts/franz-go-tests.sh SPOOL_BINARY | --kafka [FLAG...]
# The flags are the test program's, such as -test.run=TestTxnEtl. KGO_TEST_RECORDS is the size of the large tests
# (default: 20000). The version is the client matrix's. Needs Go 1.26, and keeps the output in target/clients/.
set -euo pipefail
# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/kafka-tools/support.sh"

built=$root/target/clients
package=github.com/twmb/franz-go/pkg/kgo
# As in tests/clients/Makefile, whose compiled packages this shares.
export GOMODCACHE=$built/go/modules GOCACHE=$built/go/cache CGO_ENABLED=0
export GOFLAGS="-modcacherw -buildvcs=false '-gcflags=all=-N -l -dwarf=false'"
go -C "$root/tests/clients/go" test -vet=off -c -o "$built/go/kgo.test" "$package"
sources=$(go -C "$root/tests/clients/go" list -f '{{.Dir}}' "$package")

start_cluster group.initial.rebalance.delay.ms=0
status=0
(
    cd "$sources"
    KGO_SEEDS=$address KGO_TEST_RECORDS=${KGO_TEST_RECORDS:-20000} \
        "$built/go/kgo.test" -test.v -test.timeout=20m "${@:2}"
) &>"$built/franz-go-tests.log" || status=$?
stop_broker

grep -E '^ *--- (FAIL|SKIP)|^panic:' "$built/franz-go-tests.log" || true
awk '/^--- / { count[$2]++ }
    END { printf "%d passed, %d failed, %d skipped\n", count["PASS:"], count["FAIL:"], count["SKIP:"] }' \
    "$built/franz-go-tests.log"
echo "The output is in $built/franz-go-tests.log"
exit "$status"
