#!/usr/bin/env bash
# Stops qwen3-235b-a22b on one node, and nothing else. The job first saves its last whole step.
# Usage: stop.sh [--now], where --now saves nothing more
# Written by vime from the spec: change that and compile again, rather than this file.
set -euo pipefail

: "${VIME_NODE:?start the script of this name under nodes/ instead}"
if [[ $# != 0 && $* != --now ]]; then
	echo "usage: stop.sh [--now]" >&2
	exit 2
fi
container=vime-qwen3-235b-a22b-$VIME_NODE-21000
found="$(docker ps --all --quiet --filter "name=^${container//./\\.}$")"
if [[ -z $found ]]; then
	echo "qwen3-235b-a22b is not running on $VIME_NODE"
	exit 0
fi
echo "waiting for qwen3-235b-a22b to stop on $VIME_NODE" >&2
# The job says what it is waiting for.
docker logs --follow --since "$(date +%s.%N)" "$found" >&2 &
trap 'kill $! 2>/dev/null || true' EXIT
# The engine removes a container that has stopped, which races with each of these.
[[ $* != --now ]] || docker kill --signal INT "$found" >/dev/null 2>&1 || true
docker stop "$found" >/dev/null 2>&1 || true
docker rm "$found" >/dev/null 2>&1 || true
for _ in {1..300}; do
	found="$(docker ps --all --quiet --filter "id=$found")"
	if [[ -z $found ]]; then
		echo "qwen3-235b-a22b has stopped on $VIME_NODE"
		exit 0
	fi
	sleep 0.2
done
echo "error: the container $container is still there; see: docker inspect $container" >&2
exit 1
