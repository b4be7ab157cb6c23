#!/usr/bin/env bash
# The speed and memory figures of docs/performance.md. On a CPU, run the slow open_world.py by hand.
set -euo pipefail
cd "$(dirname "$0")"
run() { printf '\n$ python %s\n' "$*"; python "$@"; }

run train.py
run train.py --stage joint
run precompute.py
if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  run train.py --stage joint --cap 24
  run train.py --stage joint --size mit-states
  run open_world.py
  run open_world.py --size cgqa --stages joint hdaoe --photos 640 256 5000 --shortlist 100
fi
run commands.py
run scale.py
