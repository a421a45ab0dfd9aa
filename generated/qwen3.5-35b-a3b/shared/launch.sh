#!/usr/bin/env bash
# Runs qwen3.5-35b-a3b on one node, and exits 0 only if the job succeeds.
# Usage: launch.sh [--fresh] [--accept-changes] [--from-step N] [--detach], or launch.sh --doctor to only check the node
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd)"
if ! command -v vime >/dev/null; then
	echo "error: vime is not on PATH; run docker.sh, which starts this script in the container" >&2
	exit 1
fi

# CANN's scripts read unset variables and parse their caller's arguments, so they get a function of their own.
# They come first, since they overwrite what is exported before them.
load_cann() {
	if [[ ! -r $1 ]]; then
		echo "error: $1 is missing; install CANN with NNAL, or set cluster.cann_path" >&2
		exit 1
	fi
	local script=$1
	set +eu --
	# shellcheck source=/dev/null
	source "$script"
	set -eu
}
load_cann /usr/local/Ascend/ascend-toolkit/set_env.sh
# Triton's compiler, which only some releases have.
if [[ -e ${ASCEND_HOME_PATH:-}/share/info/ascendnpu-ir/bin/set_env.sh ]]; then
	load_cann "$ASCEND_HOME_PATH/share/info/ascendnpu-ir/bin/set_env.sh"
fi
load_cann /usr/local/Ascend/nnal/atb/set_env.sh

# An empty entry, as CANN's scripts leave one, means the working folder, where a vime/ would replace the package.
[[ -z ${PYTHONPATH:-} ]] || PYTHONPATH="$(sed -E 's/:+/:/g; s/^:|:$//g' <<<"$PYTHONPATH")"

# rehearse.sh comes this far. Its miniature has a launch.sh of its own, which does the rest.
[[ ${1:-} != --rehearse ]] || exec vime rehearse "$job_dir/job.json" --on-device "${@:2}"

# Ray and the engines hold a connection for each sample in flight.
ulimit -Sn "$(ulimit -Hn)"

# This node's place in the network. Inherited values must not point Ray or torch elsewhere.
unset RAY_ADDRESS RAY_REDIS_ADDRESS MASTER_ADDR MASTER_PORT
export VIME_HEAD_ADDRESS=10.0.0.1
VIME_NODE_INTERFACE=''
VIME_NODE_DEVICES='0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15'
VIME_NUM_DEVICES=16
[[ -n $VIME_NODE_INTERFACE ]] || VIME_NODE_INTERFACE="$(vime supervisor interface "$VIME_NODE_ADDRESS")"
export VLLM_HOST_IP="$VIME_NODE_ADDRESS"
export HCCL_IF_IP="$VIME_NODE_ADDRESS"
export GLOO_SOCKET_IFNAME="$VIME_NODE_INTERFACE"
export TP_SOCKET_IFNAME="$VIME_NODE_INTERFACE"
export HCCL_SOCKET_IFNAME="=$VIME_NODE_INTERFACE"

# This node's devices. A platform may have given it others than the first.
export ASCEND_RT_VISIBLE_DEVICES="${VIME_GIVEN_DEVICES:-$VIME_NODE_DEVICES}"
# Logs arrive as they are written.
export PYTHONUNBUFFERED=1
# A job contacts only what its spec names.
export HF_HUB_DISABLE_TELEMETRY=1
# Every rank would repeat the same advice.
export TRANSFORMERS_VERBOSITY=error
# HCCL keeps to the job's ports.
export HCCL_HOST_SOCKET_PORT_RANGE=21200-21299
# Unset, groups on one device clash.
export HCCL_NPU_SOCKET_PORT_RANGE=21300-21399
# Ranks finish loading a large model minutes apart.
export HCCL_CONNECT_TIMEOUT=1800
# Sleep mode and IPC need it off.
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:False
# Weights in the NZ format cannot be updated.
export VLLM_ASCEND_ENABLE_NZ=0
# Off wherever weight updates are known to work.
export VLLM_USE_AOT_COMPILE=0
# CANN's argument cache is off in those jobs too.
export DISABLE_L2_CACHE=1
# Megatron asks for it on any hardware.
export CUDA_DEVICE_MAX_CONNECTIONS=1
# A second thread prepares launches. An engine with graphs gets 1.
export TASK_QUEUE_ENABLE=2
# Ray leaves the list of devices alone.
export RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES=1

if [[ $VIME_NODE == npu-01 ]]; then
	VIME_RAY_ROLE=(--head --port 21000 --ray-client-server-port 21003 --dashboard-host 127.0.0.1 --dashboard-port 21001)
else
	VIME_RAY_ROLE=(--address "$VIME_HEAD_ADDRESS:21000")
fi

# The supervisor checks this node with `vime doctor`, and runs the Ray command below. The head's also locks the
# output, waits for every node and runs the job. At the end each stops what it started, and nothing else.
exec vime supervisor start --job "$job_dir/job.json" --node "$VIME_NODE" "$@" --ray \
	ray start --block --disable-usage-stats --log-color false "${VIME_RAY_ROLE[@]}" \
	--node-ip-address "$VIME_NODE_ADDRESS" --include-log-monitor false \
	--num-cpus 0 --num-gpus 0 \
	--resources "{\"NPU\": $VIME_NUM_DEVICES, \"vime_node_$VIME_NODE\": 1}" \
	--node-manager-port 21008 --object-manager-port 21009 \
	--dashboard-agent-listen-port 21010 --dashboard-agent-grpc-port 21011 \
	--runtime-env-agent-port 21012 --metrics-export-port 21013 \
	--min-worker-port 21500 --max-worker-port 21999
