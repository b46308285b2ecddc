#!/usr/bin/env bash
# Proves what an acknowledgement promises, with real power cuts on loop devices: on ext4 and on XFS, for one node
# and for three, with no setting that bears on syncing or on replicas.
#
#   scripts/power-cuts.sh [--cuts N] [--file-system ext4|xfs] [--override KEY=VALUE]... [--skip-if-not-permitted]
#
# --override expects the same of brokers with that setting, so with spool.sync=background the run must fail.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/real-disks.sh
source scripts/real-disks.sh

skip=false
file_system=
export SPOOL_CUTS=50 SPOOL_OVERRIDES=
usage() {
    echo "usage: $0 [--cuts N] [--file-system ext4|xfs] [--override KEY=VALUE]... [--skip-if-not-permitted]" >&2
    exit 2
}
while (($#)); do
    case $1 in
    --cuts) SPOOL_CUTS=$2 && shift ;;
    --file-system)
        [[ ${2-} == ext4 || ${2-} == xfs ]] || usage
        file_system=$2 && shift
        ;;
    --override) SPOOL_OVERRIDES+=" $2" && shift ;;
    --skip-if-not-permitted) skip=true ;;
    *) usage ;;
    esac
    shift
done
run_on_real_disks "$skip" "real_disks::power::$file_system"
