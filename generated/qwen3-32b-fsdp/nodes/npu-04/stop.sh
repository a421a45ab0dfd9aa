#!/usr/bin/env bash
# Stops qwen3-32b-fsdp on npu-04, and nothing else. The job saves its last whole step if it can in time.
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

running="$(docker ps --quiet --filter label=vime.container=vime-qwen3-32b-fsdp-npu-04-21000)"
if [[ -n $running ]]; then
	docker stop -t 180 "$running" >/dev/null
	echo "qwen3-32b-fsdp has stopped on npu-04"
else
	echo "qwen3-32b-fsdp is not running on npu-04"
fi
