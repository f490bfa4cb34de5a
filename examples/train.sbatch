#!/bin/bash
# Copy this file, set the resources, and submit it once:
#
#     sbatch train.sbatch train.py optim.lr=3e-4
#
# The job then comes back after every preemption and time limit, until the run is finished.

#SBATCH --job-name=train
#SBATCH --time=04:00:00
#SBATCH --nodes=1
#SBATCH --cpus-per-task=1

# One task a GPU. To ask for the GPUs, remove the first # of ##SBATCH.
#SBATCH --ntasks-per-node=2
##SBATCH --gpus-per-node=2

# Allow requeueing, and keep the output of earlier attempts.
#SBATCH --requeue
#SBATCH --open-mode=append

# Warn the tasks this many seconds before the time limit: enough for a step and a save, and well
# below --time.
#SBATCH --signal=USR1@300

# Slurm sends SIGTERM to this shell too. If the shell died of it, the job could end mid-save.
trap : TERM

# srun starts one rank a task. If one fails, the others are ended instead of waiting for it.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"
status=$?

# A run requeues its job itself, but it cannot if it is preempted while Python is still starting.
# `Incomplete` leaves alone a job that is already requeued or cancelled.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [ $status -ne 0 ] && scontrol show job "$job" | grep -q 'PreemptTime=[0-9]'; then
    scontrol requeue Incomplete "$job"
fi
exit $status
