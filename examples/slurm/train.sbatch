#!/usr/bin/env bash
# sbatch examples/slurm/train.sbatch --model MODEL --data FILE --out FOLDER [FLAG...]
#
# Runs `farspan train` with one rank per task. FOLDER should be on a shared file system. Two minutes
# before the time limit, the ranks save and exit; submit the same command again to go on.
#
# This has run on one CPU node with two tasks, under Slurm 22.05. It has not run on several nodes,
# or on GPUs, for which you add `--gpus-per-node` with the number of tasks per node.
#SBATCH --job-name=farspan
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# shellcheck disable=SC2016 # each task expands these for itself
srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec farspan train "$@"' farspan "$@"
