#!/usr/bin/env bash
# Checks TLS, SASL, ACLs and quotas with Java's client, librdkafka, kcat, Kafka's tools and spool's own commands.
#
# Usage: scripts/security-check.sh [SPOOL_BINARY | --kafka]    (default: a fresh debug build)
# --kafka runs the checks of one broker against Apache Kafka, to check the checks and spool's commands. Each script
# in security/ takes the same argument, and can then be run alone. Needs kcat, openssl, a JDK, Maven, Python and Node.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
for program in kcat openssl keytool npm; do
    if ! command -v "$program" >/dev/null; then
        echo "error: $program is not installed; install the packages kcat, openssl, npm and default-jdk-headless" >&2
        exit 1
    fi
done
"$root/scripts/kafka.sh" libs >/dev/null
make --silent --jobs=2 -C "$root/tests/clients" java python openid
if [[ ${1:---kafka} == --kafka ]]; then
    cargo build --locked --quiet --manifest-path "$root/Cargo.toml"
fi
broker=${1:-${CARGO_TARGET_DIR:-$root/target}/debug/spool}
"$root/scripts/security/principals.sh"
"$root/scripts/security/clients.sh" "$broker"
"$root/scripts/security/sessions.sh" "$broker"
[[ $broker == --kafka ]] || "$root/scripts/security/cluster.sh" "$broker"
echo "real clients connect, and are refused, as they should"
