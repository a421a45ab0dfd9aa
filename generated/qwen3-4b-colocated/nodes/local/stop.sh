#!/usr/bin/env bash
# Stops qwen3-4b-colocated on local, and nothing else. The job saves its last whole step if it can in time.
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

running="$(docker ps --quiet --filter label=vime.container=vime-qwen3-4b-colocated-local-21000)"
if [[ -n $running ]]; then
	docker stop -t 180 "$running" >/dev/null
	echo "qwen3-4b-colocated has stopped on local"
else
	echo "qwen3-4b-colocated is not running on local"
fi
