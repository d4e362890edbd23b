#!/bin/bash
# Independent jobs that each collect one part of the rows into one store:
#
#     sbatch configs/slurm/collect_array.sh --model MODEL --data train.jsonl --out /shared/train
#
# If some fail or run out of time, submit the same line again: finished rows are not repeated. For the same reason,
# do not add --overwrite, with which a job that starts after the store is complete would begin it afresh.
#
#SBATCH --job-name=gradattr
#SBATCH --array=1-16
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
#SBATCH --open-mode=append
set -euo pipefail

# To submit only some parts, give their number as well: PARTS=16 sbatch --array=3,7 ...
parts="${PARTS:-${SLURM_ARRAY_TASK_MAX:?submit this script with sbatch}}"

# With exec, the scheduler's SIGTERM reaches gradattr, which then saves its finished rows.
exec gradattr collect "$@" --part "$SLURM_ARRAY_TASK_ID/$parts"
