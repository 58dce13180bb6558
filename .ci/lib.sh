# shellcheck shell=bash
# Installs what a check needs, if it is missing. Sourced by .ci/run and by each of .ci/steps.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/sandmeter-ci
export PATH=$tools/bin:$PATH:/usr/local/go/bin:/usr/sbin

have() { command -v "$1" >/dev/null; }

# need_apt COMMAND PACKAGE... installs Debian's packages unless COMMAND is there.
need_apt() {
  have "$1" && return
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${@:2}" >/dev/null
}

# need_conda COMMAND PACKAGE installs conda-forge's package, in a folder of its own, unless COMMAND is there.
need_conda() {
  have "$1" && return
  if ! have micromamba; then
    echo "$1 is missing: put it on PATH, or install micromamba, which fetches $2 from conda-forge" >&2
    return 1
  fi
  micromamba create -qy -p "$tools/$1" -c conda-forge "$2"
  mkdir -p "$tools/bin"
  ln -sf "$tools/$1/bin/$1" "$tools/bin/"
}
