#!/bin/bash
#SBATCH --job-name=tapline
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
#
# One shard; see submit.sh. Slurm requeues it after preemption or the loss of a node. It requeues
# itself a minute before its time limit, and twice if tapline is killed. A crash would only happen again.
set -u
pipeline=$1 dir=$2

requeue() {
    if [ "${SLURM_RESTART_COUNT:-0}" -ge "${RESTARTS:-20}" ]; then
        echo "This task has been restarted ${SLURM_RESTART_COUNT:-0} times, and gives up." >&2
        exit 1
    fi
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" || exit 1
    # Slurm ends the job. Ending first could count as the shard's result.
    sleep 300
    exit 1
}
trap requeue USR1

tapline run "$pipeline" --shard auto --out "$dir/shards" --resume &
wait $!
status=$?
# SIGKILL, as when the node runs out of memory.
if [ $status -eq 137 ]; then
    kills=$dir/logs/shard-$SLURM_ARRAY_TASK_ID.kills
    echo "$SLURM_ARRAY_JOB_ID" >>"$kills"
    [ "$(grep -cx "$SLURM_ARRAY_JOB_ID" "$kills")" -gt "${KILLS:-2}" ] || requeue
    echo "tapline has been killed too often. Give the job more memory, or set session.memory." >&2
fi
exit $status
