#!/usr/bin/env bash
# Run the quick tests on other versions than CI's, in a fresh environment. It needs uv.
#
#   tools/versions.sh lowest [PYTHON]    the lowest version of each dependency that we declare
#   tools/versions.sh highest PYTHON     the newest of each, as on a new Python
#
# With KEEP set to a folder, that environment is used and left, with whatever torch it holds.
set -euo pipefail
cd "$(dirname "$0")/.."
resolution=${1:?Say lowest or highest}
environment=${KEEP:-$(mktemp -d)}
[ -n "${KEEP:-}" ] || trap 'rm -rf "$environment"' EXIT
[ -x "$environment/bin/python" ] || uv venv --python "${2:-python3}" "$environment"

install=(uv pip install --quiet --python "$environment/bin/python")
"${install[@]}" --resolution "${resolution/lowest/lowest-direct}" --editable .
uv pip freeze --python "$environment/bin/python" --exclude-editable | grep == >"$environment/pins"
# The tools of the tests are not ours to pin, and may not move what is installed.
"${install[@]}" --constraint "$environment/pins" \
    hypothesis nltk openai openpyxl peft pytest pytest-xdist rapidfuzz sacrebleu "dask[distributed]"
cat "$environment/pins"
"$environment/bin/python" -m pytest -n "${WORKERS:-2}" -q -m "not slow"
