#!/usr/bin/env bash
# Runs spool on tmpfs, ext4 and XFS volumes that fill up, stall or fail.
#
#   scripts/disk-faults.sh [--skip-if-not-permitted]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/real-disks.sh
source scripts/real-disks.sh

case ${1-} in
'') skip=false ;;
--skip-if-not-permitted) skip=true ;;
*) echo "usage: $0 [--skip-if-not-permitted]" >&2 && exit 2 ;;
esac
run_on_real_disks "$skip" real_disks::full real_disks::failing real_disks::stalled
