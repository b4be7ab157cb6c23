#!/usr/bin/env bash
# The speed and memory figures that need no dataset and no download. docs/results.md gives the other commands.
set -euo pipefail
cd "$(dirname "$0")"
run() { printf '\n$ python %s\n' "$*"; python "$@"; }

if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  run open_world.py
  run open_world.py --size cgqa --stages joint hdaoe --photos 640 256 5000 --shortlist 100
fi
run commands.py
run scale.py
run review.py --photos 100000
