#!/usr/bin/env bash
# Written by vime from the spec. Stops qwen3-32b-lora on local. Its steps and flags are in shared/stop.sh.
export VIME_NODE=local
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/stop.sh" "$@"
