#!/bin/bash
# Runs a fedtrain command or a binary of your own under SLURM, and requeues it until it is done.
#
#   sbatch experiments/job.sbatch fedtrain train --total_rounds=2000
#   sbatch experiments/job.sbatch python experiments/own_model.py --hidden=128
#   sbatch --array=0-2 experiments/job.sbatch fedtrain sweep --seeds=0,1,2
#
# In an array, {task} in an argument stands for the task's index. Without one, --cell=INDEX is added.
# Options given to sbatch override these:
#SBATCH --job-name=fedtrain
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

if (($# == 0)) || [[ -z ${SLURM_JOB_ID-} ]]; then
  echo "error: Submit this script with a command, as in: sbatch job.sbatch fedtrain train" >&2
  exit 2
fi

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID-} ]]; then
  # One task's SLURM_JOB_ID is the array's own, and requeueing that would restart every task.
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  [[ $* == *'{task}'* ]] || set -- "$@" '--cell={task}'
  set -- "${@//'{task}'/$SLURM_ARRAY_TASK_ID}"
fi

# The shell runs its traps only while the command is in the background.
"$@" &
pid=$!
is_ended_by_slurm=false
trap 'kill -USR1 $pid 2> /dev/null' USR1
trap 'is_ended_by_slurm=true; kill -TERM $pid 2> /dev/null' TERM

# A grace time is announced to job steps alone, so an idle step listens for it. The command itself
# stays out of srun, which takes a SIGTERM as an order to kill it.
(
  said=$(srun --overlap --nodes=1 --ntasks=1 --job-name=listener sleep infinity 2>&1 < /dev/null)
  case $? in
    143) kill -TERM $pid ;;
    138) kill -USR1 $pid ;;
    0 | 137) ;;
    *) echo "warning: This job will not notice a grace time, because srun failed: $said" >&2 ;;
  esac
) &
listener=$!

while kill -0 $pid 2> /dev/null; do wait $pid; done # A trap cuts `wait` short.
wait $pid
status=$?
kill $listener 2> /dev/null

# The run has saved and wants to go on. But a job that SLURM is ending is SLURM's to requeue or not:
# to ask for it would undo a scancel.
if ((status == 138 || status == 143)) && ! $is_ended_by_slurm; then
  state=$(squeue --noheader --format=%T --jobs="$job")
  if [[ ${state:-RUNNING} == RUNNING ]]; then
    scontrol requeue "$job"
  fi
fi
exit $status
