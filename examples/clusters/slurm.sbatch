#!/bin/bash
# sbatch slurm.sbatch --gin_file=configs/tiny_lm.gin --model_dir=/shared/runs/a
#SBATCH --job-name=tfga
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The port depends on the job, since two jobs may share a node.
port=$((20000 + SLURM_JOB_ID % 10000))
WORKERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/.*/\"&:$port\"/" | paste -sd,)
export WORKERS

srun bash -c '
  export TF_CONFIG="{\"cluster\": {\"worker\": [$WORKERS]},
                     \"task\": {\"type\": \"worker\", \"index\": $SLURM_PROCID}}"
  exec python -m tfga.train "$@"' worker "$@"
status=$?

# 75 follows a signal, as before the time limit. 2 is bad input. Anything else may be a lost worker
# or a bug, so it is tried again only a few times.
if ((status == 75 || (status != 0 && status != 2 && ${SLURM_RESTART_COUNT:-0} < 10))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
