#!/bin/bash
# Runs genexp on every node of the job, and goes on after each time limit:
#   sbatch slurm.sbatch +experiment=gpt2_fsdp fsdp=hybrid_shard trainer.save_steps=500
# Options of sbatch itself override the lines below.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64
#SBATCH --time=4:00:00 --requeue --open-mode=append
# How many seconds before the limit to stop. Allow for a step, an evaluation and a checkpoint.
#SBATCH --signal=B:USR1@600

run=${RUN_DIR:-runs/$SLURM_JOB_ID}
ranks=${RANKS_PER_NODE:-$SLURM_GPUS_ON_NODE}
head=${HEAD_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export OMP_NUM_THREADS=$(((SLURM_CPUS_PER_TASK + ranks - 1) / ranks))

# The ranks take SIGUSR1 as the cue to save and stop. torchrun has to ignore it, or it would die first.
trap 'warned=yes; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 bash -c 'trap "" USR1; exec "$@"' - \
  torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="$ranks" --max-restarts=0 \
  --rdzv-backend=c10d --rdzv-endpoint="$head:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id="$SLURM_JOB_ID" \
  -m genexp "$@" hydra.run.dir="$run" resume=auto &
step=$!
# A trapped signal ends `wait` early.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done

# A warning can also end ranks that are only starting, or have just finished. So run.json decides, not their status.
if [ -n "$warned" ]; then
  case $(grep -so '"status": "[a-z]*"' "$run/run.json") in
    *finished*) exit 0 ;;
    *failed*) ;;
    *) scontrol requeue "$SLURM_JOB_ID" ;;  # --requeue only permits this
  esac
fi
exit "$status"
