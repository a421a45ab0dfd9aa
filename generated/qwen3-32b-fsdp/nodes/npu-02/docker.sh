#!/usr/bin/env bash
# Starts the container of qwen3-32b-fsdp on npu-02, and runs launch.sh in it.
# Usage: docker.sh [--fresh] [--accept-changes] [--detach]
# Written by vime 0.1.0: change the spec and compile again, rather than this file.
set -euo pipefail

job_dir="$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../.." && pwd)"
docker_args=(
	--rm --init --network host --stop-timeout 180
	--name vime-qwen3-32b-fsdp-npu-02-21000 --label vime.container=vime-qwen3-32b-fsdp-npu-02-21000
	--shm-size 68719476736
	--privileged
	--device /dev/davinci0
	--device /dev/davinci1
	--device /dev/davinci2
	--device /dev/davinci3
	--device /dev/davinci4
	--device /dev/davinci5
	--device /dev/davinci6
	--device /dev/davinci7
	--device /dev/davinci_manager
	--device /dev/devmm_svm
	--device /dev/hisi_hdc
	--mount "type=bind,\"source=${job_dir//\"/\"\"}\",target=/opt/vime-job,readonly"
	--mount 'type=bind,source=/usr/local/Ascend/driver,target=/usr/local/Ascend/driver,readonly'
	--mount 'type=bind,source=/usr/local/dcmi,target=/usr/local/dcmi,readonly'
	--mount 'type=bind,source=/etc/ascend_install.info,target=/etc/ascend_install.info,readonly'
	--mount 'type=bind,source=/models/Qwen3-32B,target=/models/Qwen3-32B,readonly'
	--mount 'type=bind,source=/data/verl/gsm8k/train.parquet,target=/data/verl/gsm8k/train.parquet,readonly'
	--mount 'type=bind,source=/data/verl/gsm8k/test.parquet,target=/data/verl/gsm8k/test.parquet,readonly'
	--mount 'type=bind,source=/shared/runs/qwen3-32b-fsdp,target=/shared/runs/qwen3-32b-fsdp'
	--env RAY_AUTH_TOKEN
)
launch_args=()
for flag in "$@"; do
	if [[ $flag == --detach ]]; then docker_args+=(--detach); else launch_args+=("$flag"); fi
done

mkdir -p -- /shared/runs/qwen3-32b-fsdp
exec docker run "${docker_args[@]}" --entrypoint bash vime:0.1.0-a2 \
	/opt/vime-job/nodes/npu-02/launch.sh "${launch_args[@]}"
