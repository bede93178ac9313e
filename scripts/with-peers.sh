#!/bin/sh
# Runs a command with PEERS naming a folder that has Transformers, nnsight, SAELens and llama-server, all for the CPU.
set -eu
. "$(dirname "$0")/packages.sh"

conda_env peers python=3.12 pip pytorch-cpu=2.13 transformers=5.17 'llama.cpp=9222=cpu*'
export PEERS="$tools/peers"
[ -d "$PEERS/lib/python3.12/site-packages/nnsight" ] || "$PEERS/bin/pip" install --quiet nnsight==0.8.1
[ -d "$PEERS/lib/python3.12/site-packages/sae_lens" ] || "$PEERS/bin/pip" install --quiet sae-lens==6.57.2
exec "$@"
