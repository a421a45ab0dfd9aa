#!/usr/bin/env bash
# Written by vime from the spec. Runs moonlight-16b-a3b on local. Its steps and flags are in shared/launch.sh.
export VIME_NODE=local VIME_NODE_ADDRESS=127.0.0.1
exec bash "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../shared/launch.sh" "$@"
