#!/usr/bin/env bash
# Trains under Slurm, and queues itself again at each time limit until the run is finished.
#   sbatch [--nodes=4 ...] train.sbatch CONFIG [key=value ...]
#
# Options given to sbatch win over these. Keep a task for each GPU.
#SBATCH --job-name=temper
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Five minutes to finish a step and save. Without "B:" the signal goes to the ranks, and not to this script or to srun,
# which would answer SIGTERM by killing them.
#SBATCH --signal=TERM@300
set -u

readonly program=${TEMPER:-temper}
readonly most_requeues=${TEMPER_MAX_REQUEUES:-100}
readonly requeues=${SLURM_RESTART_COUNT:-0}
readonly stopped_by_sigterm=143

if [[ $# == 0 || -z ${SLURM_JOB_ID:-} ]]; then
  echo "Usage: sbatch train.sbatch CONFIG [key=value ...]" >&2
  exit 2
fi

# One task of an array has the array's own id, which would requeue them all.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# Only the first start may replace what output_dir holds, or go back to step 1.
resume=auto
for setting; do
  [[ $setting != checkpoint.resume=* ]] || resume=${setting#*=}
done
[[ $resume != never ]] || resume=auto
((requeues == 0)) || set -- "$@" overwrite=false "checkpoint.resume=$resume"

# This script gets SIGTERM only when Slurm is ending the job. Then Slurm decides whether it runs again.
ended_by_slurm=0
trap 'ended_by_slurm=1' TERM

# Some releases of srun do not inherit --cpus-per-task. A rank killed for leaving last would turn 143 into 137.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 "$program" "$@"
status=$?

((status == stopped_by_sigterm && !ended_by_slurm)) || exit "$status"
if ((requeues >= most_requeues)); then
  echo "Job $job is unfinished after $requeues requeues (TEMPER_MAX_REQUEUES). Submit it again to go on." >&2
  exit "$status"
fi
echo "Requeueing job $job, which resumes from its newest checkpoint." >&2
scontrol requeue "$job"
