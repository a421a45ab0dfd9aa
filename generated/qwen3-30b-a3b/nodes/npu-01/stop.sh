#!/usr/bin/env bash
# Stops qwen3-30b-a3b on npu-01, and nothing else. The job saves its last whole step if it can in time.
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

running="$(docker ps --quiet --filter label=vime.container=vime-qwen3-30b-a3b-npu-01-21000)"
if [[ -n $running ]]; then
	docker stop -t 180 "$running" >/dev/null
	echo "qwen3-30b-a3b has stopped on npu-01"
else
	echo "qwen3-30b-a3b is not running on npu-01"
fi
