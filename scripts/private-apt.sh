# shellcheck shell=bash
# For scripts that take packages from a Debian suite without installing them. They define `die`.

# private_apt SUITE DIR: from now on, apt-get sees only SUITE and keeps its state in DIR.
# The machine's proxy settings apply, but not its hooks. DEBIAN_MIRROR selects another mirror.
private_apt() {
    local suite=$1 dir=$2 keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    [ -r $keyring ] || die "Debian's keys are missing; run scripts/install-deps.sh debian-archive-keyring"
    mkdir -p "$dir"/{lists/partial,archives/partial,empty}
    touch "$dir/status"
    echo "deb [signed-by=$keyring] ${DEBIAN_MIRROR:-http://deb.debian.org/debian} $suite main" >"$dir/sources.list"
    cat >"$dir/apt.conf" <<EOF
Dir::State "$dir";
Dir::State::status "$dir/status";
Dir::Cache "$dir";
Dir::Etc::SourceList "$dir/sources.list";
Dir::Etc::SourceParts "$dir/empty";
Dir::Etc::Parts "$dir/empty";
Dir::Etc::Preferences "$dir/empty/none";
Dir::Etc::PreferencesParts "$dir/empty";
Acquire::Languages "none";
Acquire::Retries "3";
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Debug::NoLocking "true";
$(apt-config dump Acquire::http Acquire::https)
EOF
    export APT_CONFIG=$dir/apt.conf
    apt-get -qq --error-on=any update
}
