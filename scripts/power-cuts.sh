#!/usr/bin/env bash
# Proves what an acknowledgement promises, with real power cuts on loop devices, for one node and for three.
#
#   scripts/power-cuts.sh [--cuts N] [--without-flush] [--skip-if-not-permitted]
#
# --without-flush expects the same of brokers that do not sync, and so must fail.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/real-disks.sh
source scripts/real-disks.sh

skip=false
export SPOOL_CUTS=50
while (($#)); do
    case $1 in
    --cuts) SPOOL_CUTS=$2 && shift ;;
    --without-flush) export SPOOL_NO_FLUSH=1 ;;
    --skip-if-not-permitted) skip=true ;;
    *) echo "usage: $0 [--cuts N] [--without-flush] [--skip-if-not-permitted]" >&2 && exit 2 ;;
    esac
    shift
done
run_on_real_disks "$skip" real_disks::power
