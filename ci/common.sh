# Sourced by every script here: moves to the checkout and puts its environment first on PATH.
set -euo pipefail
CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
venv=$PWD/.venv
export PATH=$venv/bin:$PATH
# Container images often set this. Each of the suites' thousands of processes would then compile
# the library, the harness and its tests again.
unset PYTHONDONTWRITEBYTECODE

step() { printf '\n== %s\n' "$*"; }

fail() {
  printf 'ci/%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# For scripts that need only the tools, not a current build of the library.
require_tools() { [[ -x $venv/bin/cmake ]] || ci/setup; }

# within SECONDS COMMAND...: --foreground leaves the command where Ctrl-C reaches it.
within() {
  local status=0
  timeout --foreground --kill-after=15 "$@" || status=$?
  ((status != 124)) || fail "not finished after $1 s: ${*:2}"
  return "$status"
}

# The editable install and the wheel share one build directory, so the library compiles once.
build_options=(
  --no-build-isolation --no-deps
  --config-settings=build-dir=build/python
  --config-settings=cmake.define.HVDLIB_WERROR=ON
)

build_wheel() {
  rm -rf build/wheel
  python -m pip wheel --quiet "${build_options[@]}" --wheel-dir build/wheel/plain .
  # Its tag says which systems it runs on. A release builds on an older one, to run on more.
  auditwheel repair --wheel-dir build/wheel build/wheel/plain/*.whl
}
