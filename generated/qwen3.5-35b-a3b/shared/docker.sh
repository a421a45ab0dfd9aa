#!/usr/bin/env bash
# Starts the container of qwen3.5-35b-a3b on one node, runs launch.sh in it, and exits as that does.
# Usage: docker.sh [launch.sh's flags], or docker.sh --check to only check this host
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd)"
# shellcheck source-path=SCRIPTDIR source=container.sh
source "$job_dir/shared/container.sh"
add_mount ro /models/Qwen3.5-35B-A3B
[[ $VIME_NODE != @(npu-01) ]] || add_mount ro /data/dapo-math-17k/dapo-math-17k.jsonl
check_host
[[ " $* " != *" --check "* ]] || exit 0

mkdir -p -- /shared/runs/qwen3.5-35b-a3b
add_mount rw /shared/runs/qwen3.5-35b-a3b
add_command
for flag in "$@"; do
	[[ $flag == --detach ]] || docker_args+=("$flag")
done

[[ " $* " == *" --detach "* ]] || run_attached

# Follow the container until it is past the point of refusal, then end the client alone.
exec 3< <(exec docker run --sig-proxy=false "${docker_args[@]}" 2>&1)
client=$!
while IFS= read -r line <&3; do
	printf '%s\n' "$line" >&2
	if [[ $line == "vime: starting Ray"* || $line == "vime: waiting for the head"* ]]; then
		kill -KILL "$client"
		echo "vime: going on in the background; follow it with: docker logs --follow $container" >&2
		exit 0
	fi
done
wait "$client"
