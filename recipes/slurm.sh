#!/usr/bin/env bash
# Pretrain under SLURM, saving and requeueing before the time limit. From the repository's root:
#   sbatch --nodes 2 recipes/slurm.sh --config recipes/ijepa/vith14.yaml
# OUTPUT_DIR must be visible to every node. ACCELERATE_CONFIG chooses between DDP and FSDP2.
#SBATCH --job-name=hf-jepa
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# On each node. SLURM may send SIGUSR1 to every process, and the launcher would die of it, so it ignores the signal.
node() {
    trap '' USR1
    accelerate launch --quiet --machine_rank "$SLURM_NODEID" "$@" &
    launcher=$!
    trap 'ask_to_save "$launcher"' USR1
    wait_for "$launcher"
}

# The launcher's children also ignore the signal until they train, so it is repeated.
ask_to_save() {
    while kill -0 "$1" 2>/dev/null; do
        pkill -USR1 -P "$1"
        sleep 1
    done
}

# `wait` also returns when a trap runs.
wait_for() {
    while kill -0 "$1" 2>/dev/null; do wait "$1"; done
    wait "$1"
}
export -f node ask_to_save wait_for

# From SLURM 22.05 to 23.02, srun does not inherit the number of cores from sbatch.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} bash -c 'node "$@"' node \
    --config_file "${ACCELERATE_CONFIG:-recipes/accelerate/ddp.yaml}" \
    --num_machines "$SLURM_NNODES" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)" \
    --main_process_port "${MAIN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    recipes/pretrain.py --output_dir "${OUTPUT_DIR:-runs/slurm-$SLURM_JOB_ID}" --resume_from_checkpoint auto "$@" &
job=$!

out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
wait_for "$job"
status=$?

if $out_of_time && [ "$status" -ne 0 ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
