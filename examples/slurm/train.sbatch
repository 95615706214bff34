#!/bin/bash
# Trains on 2 nodes x 2 GPUs, and requeues itself before the time limit. The arguments go to Python:
#
#     sbatch examples/slurm/train.sbatch examples/cli.py fit --config CONFIG.yaml
#
#SBATCH --job-name=pipeline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
# The default is often one core for a rank and all its loader workers.
#SBATCH --cpus-per-task=8
# For each node. Offloaded optimizer state and asynchronous checkpoints take host memory too.
#SBATCH --mem=64G
#SBATCH --time=04:00:00
# Allow for the rest of an optimizer step, a validation and a checkpoint.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id, so it finds its own checkpoint in this folder and never another job's.
# Some versions of srun do not inherit --cpus-per-task.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@" \
    --trainer.num_nodes="$SLURM_NNODES" \
    --trainer.devices="$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir="runs/$SLURM_JOB_ID"
