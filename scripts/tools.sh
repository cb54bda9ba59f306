#!/usr/bin/env bash
# Puts the programs that the tests need into DIR/bin, unless they are on PATH already.
#
# Packages are downloaded and unpacked, never installed: an install runs maintainer scripts,
# which may start a service or load a firewall. This also needs no root.
#
# usage: tools.sh DIR PROGRAM=PACKAGE...
set -euo pipefail

dir=$1
shift
mkdir -p "$dir/bin"
dir=$(cd "$dir" && pwd)
PATH=$dir/bin:$PATH:/usr/sbin:/sbin

programs=() packages=()
for need in "$@"; do
	if ! command -v "${need%%=*}" >/dev/null; then
		programs+=("${need%%=*}")
		packages+=("${need#*=}")
	fi
done
[ ${#programs[@]} -gt 0 ] || exit 0

if ! command -v apt-get >/dev/null; then
	echo "tools.sh: missing ${programs[*]}, and there is no apt-get to fetch with: install ${packages[*]}" >&2
	exit 1
fi

echo "unpacking ${packages[*]} into $dir"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache/archives/partial" "$dir/root"
apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache"
	-o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "${packages[@]}"
for deb in "$work"/cache/archives/*.deb; do
	dpkg-deb --extract "$deb" "$dir/root"
done

triplet=$(uname -m)-linux-gnu
for program in "${programs[@]}"; do
	path=$(PATH=$dir/root/usr/sbin:$dir/root/usr/bin:$dir/root/sbin:$dir/root/bin command -v "$program")
	printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
		"$dir/root/usr/lib/$triplet:$dir/root/lib/$triplet" "$path" >"$dir/bin/$program"
	chmod +x "$dir/bin/$program"
done
