#!/usr/bin/env bash
# Written by vime from the spec. Tests node-6 with a miniature of qwen3-235b-a22b. Its steps and flags are in shared/rehearse.sh.
export VIME_NODE=node-6
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/rehearse.sh" "$@"
