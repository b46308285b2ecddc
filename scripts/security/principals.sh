#!/usr/bin/env bash
# Kafka's own SslPrincipalMapper gives the users in the table that spool's unit tests are held to.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
table=$root/tests/fixtures/principal_rules.tsv
"${JAVA_HOME:+$JAVA_HOME/bin/}java" -XX:TieredStopAtLevel=1 -cp "$root/target/clients/java/current/*" \
    "$root/tests/clients/java/PrincipalRules.java" "$table" | diff "$table" -
echo "ok: Kafka maps subjects to the users in the table"
