# shellcheck shell=bash disable=SC2034
# Sourced by the scripts that install things.
set -euo pipefail

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

# A third-party source that fails must not stop us; a package that is really missing fails later.
apt_update() {
    [[ ${apt_updated:-} ]] || apt_get update || true
    apt_updated=1
}

# Asks for root only when one of the packages is missing.
apt_install() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "installing ${missing[*]}" >&2
    apt_update
    apt_get install "${missing[@]}"
}

# The mirror that this machine already uses. Container images ship without apt's lists, hence the retry.
debian_mirror() {
    # shellcheck disable=SC2016
    local query=(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian')
    [[ $("${query[@]}") ]] || apt_update
    "${query[@]}" | sed -n 1p | grep . || die "apt knows no Debian mirror; these scripts need Debian 12 or 13"
}

# copy_source FOLDER: what an install needs. Building in the checkout would leave files there that go stale.
copy_source() {
    mkdir "$1"
    cp -rL "$project"/{brgemm,pyproject.toml,README.md,LICENSE} "$1"
}
