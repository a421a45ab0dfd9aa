#!/usr/bin/env bash
# Runs qwen3-235b-a22b under Slurm. A job that is requeued, or submitted again, resumes.
# Usage: sbatch job.sbatch [--fresh] [--accept-changes] [--from-step N]
# Written by vime from the spec: change that and compile again, rather than this file.
#SBATCH --job-name=qwen3-235b-a22b
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gres=npu:8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@180
#SBATCH --mem=0
set -euo pipefail

fail() {
	echo "error: $1" >&2
	exit 1
}

# Slurm runs a copy of this file, but remembers which file that was.
[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this file with: sbatch job.sbatch"
submitted="$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*job\.sbatch\).*/\1/p')"
job_dir="$(dirname -- "$(readlink -f -- "$submitted")")"
[[ -x $job_dir/nodes/node-0/docker.sh ]] || fail "submit job.sbatch from its folder, on storage that all nodes share"
((SLURM_JOB_NUM_NODES == 16)) || fail "Slurm gave $SLURM_JOB_NUM_NODES nodes, and cluster.slurm.nodes is 16"

flags=()
for flag in "$@"; do
	[[ $flag != --detach ]] || fail "leave out --detach, since Slurm ends what a job leaves behind"
	# A requeued job must not move its own results aside. The head goes back to a step once for each job id.
	[[ $flag != --from-step* ]] || flags+=("--slurm-job=$SLURM_JOB_ID")
	[[ $flag == --fresh && ${SLURM_RESTART_COUNT:-0} != 0 ]] || flags+=("$flag")
done

# The address from which this host reaches another. A host's own name often resolves to loopback.
address_towards() {
	local peer
	peer="$(getent ahostsv4 "$1" | sed -n '1s/ .*//p')" || fail "$SLURMD_NODENAME cannot resolve the name $1"
	PATH=$PATH:/usr/sbin:/sbin ip -o route get "$peer" | sed -n 's/.* src \([^ ]*\).*/\1/p'
}
start_node() {
	VIME_NODE_ADDRESS=$VIME_HEAD_ADDRESS
	((SLURM_NODEID == 0)) || VIME_NODE_ADDRESS="$(address_towards "$VIME_HEAD_ADDRESS")"
	export VIME_NODE_ADDRESS
	exec "$1/nodes/node-$SLURM_NODEID/docker.sh" "${@:2}"
}

# This script runs on the first node, which is the head.
second_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 2p)"
second_host="$(scontrol show node "$second_node" | sed -n 's/^ *NodeAddr=\([^ ]*\).*/\1/p')"
VIME_HEAD_ADDRESS="$(address_towards "$second_host")"
RAY_AUTH_TOKEN="${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}"
export VIME_HEAD_ADDRESS RAY_AUTH_TOKEN
task=(bash -c "$(declare -f fail address_towards start_node); start_node \"\$@\"" bash "$job_dir")

# One dead task ends all. The others get a minute to say why, before Slurm kills them.
srun --label --export=ALL --cpu-bind=none --kill-on-bad-exit=0 --wait="${SLURM_WAIT:-60}" "${task[@]}" "${flags[@]}" &
step=$!

# Slurm's own SIGTERM would reach Ray too. This one reaches only the head's supervisor, which saves first.
trap '"$job_dir/nodes/node-0/stop.sh"' TERM EXIT # a container outlives a killed task
wait "$step" || wait "$step"
