#!/usr/bin/env bash
# Stops qwen3-4b-colocated on local, and nothing else. The job saves its last whole step if it can in time.
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

container=vime-qwen3-4b-colocated-local-21000
found="$(docker ps --all --quiet --filter "name=^${container//./\\.}$")"
if [[ -z $found ]]; then
	echo "qwen3-4b-colocated is not running on local"
	exit 0
fi
# The engine removes a container that has stopped, which races with both of these.
docker stop "$found" >/dev/null 2>&1 || true
docker rm "$found" >/dev/null 2>&1 || true
for _ in {1..300}; do
	found="$(docker ps --all --quiet --filter "id=$found")"
	if [[ -z $found ]]; then
		echo "qwen3-4b-colocated has stopped on local"
		exit 0
	fi
	sleep 0.2
done
echo "error: the container $container is still there; see: docker inspect $container" >&2
exit 1
