#!/usr/bin/env bash
# Runs addition on one node, and exits 0 only if the job succeeds.
# Usage: launch.sh [--fresh] [--accept-changes] [--from-step N] [--detach], or launch.sh --doctor to only check the node
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd)"
if ! command -v vime >/dev/null; then
	echo "error: vime is not on PATH; activate the environment that has vime[runtime]" >&2
	exit 1
fi

# An empty entry, as CANN's scripts leave one, means the working folder, where a vime/ would replace the package.
[[ -z ${PYTHONPATH:-} ]] || PYTHONPATH="$(sed -E 's/:+/:/g; s/^:|:$//g' <<<"$PYTHONPATH")"

# rehearse.sh comes this far. Its miniature has a launch.sh of its own, which does the rest.
[[ ${1:-} != --rehearse ]] || exec vime rehearse "$job_dir/job.json" --on-device "${@:2}"

# Ray and the engines hold a connection for each sample in flight.
ulimit -Sn "$(ulimit -Hn)"

# This node's place in the network. Inherited values must not point Ray or torch elsewhere.
unset RAY_ADDRESS RAY_REDIS_ADDRESS MASTER_ADDR MASTER_PORT
export VIME_HEAD_ADDRESS=127.0.0.1
VIME_NODE_INTERFACE=lo
VIME_NUM_DEVICES=2
export VLLM_HOST_IP="$VIME_NODE_ADDRESS"
export GLOO_SOCKET_IFNAME="$VIME_NODE_INTERFACE"
export TP_SOCKET_IFNAME="$VIME_NODE_INTERFACE"

# Logs arrive as they are written.
export PYTHONUNBUFFERED=1
# A job contacts only what its spec names.
export HF_HUB_DISABLE_TELEMETRY=1
# Every rank would repeat the same advice.
export TRANSFORMERS_VERBOSITY=error

VIME_RAY_ROLE=(--head --port 21000 --ray-client-server-port 21003 --dashboard-host 127.0.0.1 --dashboard-port 21001)

# The supervisor checks this node with `vime doctor`, and runs the Ray command below. The head's also locks the
# output, waits for every node and runs the job. At the end each stops what it started, and nothing else.
exec vime supervisor start --job "$job_dir/job.json" --node "$VIME_NODE" "$@" --ray \
	ray start --block --disable-usage-stats --log-color false "${VIME_RAY_ROLE[@]}" \
	--node-ip-address "$VIME_NODE_ADDRESS" --include-log-monitor false \
	--num-cpus 0 --num-gpus 0 \
	--resources "{\"stand_in\": $VIME_NUM_DEVICES, \"vime_node_$VIME_NODE\": 1}" \
	--node-manager-port 21008 --object-manager-port 21009 \
	--dashboard-agent-listen-port 21010 --dashboard-agent-grpc-port 21011 \
	--runtime-env-agent-port 21012 --metrics-export-port 21013 \
	--min-worker-port 21500 --max-worker-port 21999
