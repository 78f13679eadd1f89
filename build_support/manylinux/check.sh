#!/usr/bin/env bash
# Installs a wheel beside a release of torch in a new environment, and runs it there with no
# compiler on the path: check.sh WHEEL RELEASE FOLDER
set -euo pipefail
wheel=$(realpath "$1") release=$2 folder=$3

uv venv --quiet --clear --python "${PYTHON:-python3}" "$folder"
uv pip install --quiet --python "$folder" "torch==$release.*"
uv pip install --quiet --python "$folder" "$wheel"
sed -n '/^```python/,/^```$/{/^```/!p}' README.md > "$folder/example.py"
cd "$folder"
env -i PATH="$folder/bin" HOME="$folder" python -m spatial_hash
env -i PATH="$folder/bin" HOME="$folder" python example.py
