#!/bin/sh
# Runs a command with PEERS naming a folder that has Transformers, nnsight, SAELens, TransformerLens
# and lm-evaluation-harness, all for the CPU.
set -eu
. "$(dirname "$0")/packages.sh"

conda_env peers python=3.12 pip pytorch-cpu=2.13 transformers=5.17
export PEERS="$tools/peers"
"$PEERS/bin/pip" install --quiet nnsight==0.8.1 sae-lens==6.57.2 transformer-lens==4.5.0 'lm-eval[api]==0.4.13' accelerate==1.16.0
exec "$@"
