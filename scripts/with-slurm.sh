#!/bin/sh
# Runs a command with Slurm's programs at hand. The test of examples/slurm starts its own daemons, on Linux only.
set -eu
. "$(dirname "$0")/packages.sh"

PATH="$PATH:/usr/sbin"
if [ "$(uname)" = Linux ] && ! { has munged && has slurmctld && has slurmd && has sbatch; }; then
    use_packages slurm munge slurmctld slurmd slurm-client
    for daemon in slurmctld slurmd slurmstepd; do
        [ ! -e "$unpacked/usr/sbin/$daemon-wlm" ] || ln -sf $daemon-wlm "$unpacked/usr/sbin/$daemon"
    done
    # Slurm would look for these where its package installs them.
    for plugins in "$unpacked"/usr/lib/*/slurm-wlm; do
        [ ! -d "$plugins" ] || export TAPLINE_TEST_SLURM_PLUGINS="$plugins" LD_LIBRARY_PATH="$plugins:$LD_LIBRARY_PATH"
    done
fi
exec "$@"
