#!/usr/bin/env bash
# Fetches the programs that the tests need into DIR.
#
# Packages are downloaded and unpacked, never installed: an install runs maintainer scripts,
# which may start a service or load a firewall. This also needs no root.
#
#   DIR/system   the unpacked packages, which lab.Node.Boot lays over /usr, /etc and /var
#   DIR/bin      for PATH: those programs that are harmless outside a lab, where the machine lacks them
#
# usage: tools.sh DIR
set -euo pipefail

# PROGRAM=PACKAGE
on_path=(nft=nftables dnsmasq=dnsmasq-base ip=iproute2 initdb=postgresql postgres=postgresql
	systemd-analyze=systemd rpm=rpm rpm2cpio=rpm2cpio chromium=chromium)
# These change the machine that they run on, so they are never put on PATH.
in_lab=(nftables iptables ufw firewalld dbus-daemon shorewall shorewall6 docker.io containerd runc tini busybox-static)
# The first to know "!override" was 2.24.4.
compose_version=2.40.3

mkdir -p "$1/bin"
dir=$(cd "$1" && pwd)
system=$dir/system
stamp=$(cksum <"$0")
[ "$(cat "$dir/stamp" 2>/dev/null)" != "$stamp" ] || exit 0

work=$(mktemp -d "$dir/work.XXXXXX")
trap 'wait; rm -rf "$work"' EXIT
new=$work/system

# locate PROGRAM ROOT prints where Debian's packages put a program under ROOT. Chromium's script only works if installed.
locate() {
	PATH=${2:+$2/usr/lib/chromium:}$(printf '%s:' "$2"/usr/lib/postgresql/*/bin)$2/usr/sbin:$2/usr/bin type -P "$1"
}

# Debian 12 has only Compose 1, which cannot replace a service's ports.
fetch_compose() {
	if command -v micromamba >/dev/null &&
		micromamba create --quiet --yes --no-deps --root-prefix "$work/mamba" --prefix "$work/compose" \
			--channel conda-forge "docker-compose>=$compose_version" >/dev/null; then
		cp -L "$(find -L "$work/compose" -type f -name docker-compose | head -1)" "$work/docker-compose"
	else
		echo "building Compose $compose_version, which takes some minutes"
		# "go install" refuses it, since its go.mod excludes some versions.
		local source
		source=$(go -C "$work" mod download -json "github.com/docker/compose/v2@v$compose_version" | sed -n 's/.*"Dir": "\(.*\)",/\1/p')
		CGO_ENABLED=0 go -C "$source" build -o "$work/docker-compose" ./cmd
	fi
}

unpack() {
	echo "unpacking $* into $dir"
	mkdir -p "$work/lists/partial" "$work/cache/archives/partial" "$new"/usr/{bin,sbin,lib}
	ln -s usr/bin usr/sbin usr/lib "$new"
	local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache"
		-o Acquire::Languages=none -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
	"${apt[@]}" update
	"${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$@"
	for deb in "$work"/cache/archives/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x -C "$new" --keep-directory-symlink
	done
}

# configure does what matters of the maintainer scripts' work.
configure() {
	for program in {iptables,ip6tables}{,-save,-restore}; do
		ln -sf xtables-nft-multi "$new/usr/sbin/$program"
	done
	cp "$new"/usr/share/ufw/{ufw.conf,iptables/*.rules} "$new/etc/ufw"
	chmod 640 "$new"/etc/ufw/*.rules
	"$(locate python3 "$new" || locate python3 "")" -m compileall -qq -s "$new" -p / \
		"$new"/usr/lib/python3/dist-packages/{ufw,firewall} || true # It only saves time.
	install -D "$work/docker-compose" "$new/usr/libexec/docker/cli-plugins/docker-compose"
}

if ! command -v apt-get >/dev/null; then
	echo "tools.sh: there is no apt-get to fetch with; run the tests on Debian, or in a virtual machine that has it" >&2
	exit 1
fi
packages=("${in_lab[@]}")
for need in "${on_path[@]}"; do
	locate "${need%%=*}" "" >/dev/null || packages+=("${need#*=}")
done
fetch_compose &
unpack "${packages[@]}"
wait $!
configure
[ ! -e "$system" ] || mv "$system" "$work/old"
mv "$new" "$system"

libraries=$system/usr/lib/$(uname -m)-linux-gnu
for need in "${on_path[@]}"; do
	program=${need%%=*}
	if path=$(locate "$program" ""); then
		ln -sf "$path" "$work/$program"
	else
		printf '#!/bin/sh\nRPM_CONFIGDIR="%s" LD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
			"$system/usr/lib/rpm" "$libraries:$libraries/systemd:$libraries/pulseaudio:$system/usr/lib/chromium" "$(locate "$program" "$system")" >"$work/$program"
		chmod +x "$work/$program"
	fi
	mv "$work/$program" "$dir/bin"
done
echo "$stamp" >"$dir/stamp"
