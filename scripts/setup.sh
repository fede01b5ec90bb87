# Sourced by the other scripts: installs what is missing, and says so.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH="$PATH:$HOME/.cargo/bin:/usr/sbin"
for folder in /usr/lib/postgresql/*/bin /opt/homebrew/opt/postgresql*/bin /usr/local/opt/postgresql*/bin; do
  if [[ -d $folder ]]; then PATH="$PATH:$folder"; fi
done

have() { command -v "$1" >/dev/null; }

# need PROGRAM APT_PACKAGE BREW_PACKAGE
need() {
  if have "$1"; then return; fi
  if have apt-get; then
    echo "$1 is missing: installing $2 with apt" >&2
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if [[ $EUID != 0 ]]; then as_root=(sudo "${as_root[@]}"); fi
    if [[ -z ${apt_is_current:-} ]]; then "${as_root[@]}" apt-get -qq update >&2; fi
    apt_is_current=yes
    "${as_root[@]}" apt-get -qq install -y --no-install-recommends "$2" >&2
  elif have brew; then
    echo "$1 is missing: installing $3 with Homebrew" >&2
    brew install "$3" >&2
  else
    echo "$1 is missing, and there is neither apt nor Homebrew to install it with" >&2
    exit 1
  fi
}

need_rust() {
  need cc build-essential gcc
  if ! have cargo; then
    need curl curl curl
    echo "cargo is missing: installing Rust with rustup" >&2
    curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
  fi
}

need_redis() {
  if ! have valkey-server; then need redis-server redis-server redis; fi
}

# from_conda PACKAGE VERSION: prints the path of that server, which it keeps under target/.
from_conda() {
  local prefix="$PWD/target/servers/$1-$2"
  if [[ ! -x $prefix/bin/$1 ]]; then
    echo "installing $1 $2 from conda-forge into target/servers" >&2
    micromamba create -qy -p "$prefix" -c conda-forge "$1=$2" >&2 || return
  fi
  echo "$prefix/bin/$1"
}
