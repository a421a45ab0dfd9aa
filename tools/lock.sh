#!/usr/bin/env bash
# Renews requirements/lock/: the newest release of each package that pyproject.toml and requirements/ allow.
# Usage: make lock
set -euo pipefail
cd "$(dirname "$0")/.."

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/venv"
"$work/venv/bin/python" -m pip install --quiet --no-input uv
mkdir "$work/lock"

# A lock is a constraints file for pip, and holds for every platform and every Python from the given one.
lock() {
	local name=$1 python=$2
	shift 2
	"$work/venv/bin/uv" pip compile --quiet --universal --python-version "$python" --no-annotate \
		--custom-compile-command 'make lock' --output-file "$work/lock/$name.txt" "$@" >/dev/null
}

vime=(pyproject.toml --extra runtime --extra tracking requirements/{build,megatron}.txt)

# vLLM's wheel for CUDA says what its build for the CPU needs, without its own torch and these packages.
lock_tests() {
	local name=$1 python=$2 versions=$3
	printf '%s\n' fastsafetensors flashinfer-cubin flashinfer-python humming-kernels nvidia-cudnn-frontend \
		nvidia-cutlass-dsl quack-kernels tilelang tokenspeed-mla torchaudio torchvision >"$work/cuda-only.txt"
	{ grep '^torch==' "$versions" && echo apache-tvm-ffi; } >"$work/overrides.txt"
	lock "$name" "$python" "${vime[@]}" --extra import --extra dev requirements/{vllm,vllm-build}.txt \
		--constraints "$versions" --overrides "$work/overrides.txt" --excludes "$work/cuda-only.txt" --no-emit-package vllm
}

lock_tests cpu 3.11 requirements/constraints.txt
lock_tests image-versions 3.12 requirements/image-versions.txt
# The Dockerfile holds the packages that this leaves out at its base's releases.
lock ascend-image 3.12 "${vime[@]}" requirements/image.txt --constraints requirements/image-base.txt \
	--no-emit-package={torch,numpy,transformers,pydantic,pydantic-core,fastapi}
lock peer 3.11 requirements/peer.txt
lock verl 3.11 requirements/verl.txt
mv "$work"/lock/* requirements/lock/
