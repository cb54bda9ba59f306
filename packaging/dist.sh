#!/usr/bin/env bash
# Builds a release into dist/: an archive for each target, and for Linux a .deb and an .rpm too.
#
# usage: dist.sh NFPM
#
#   TARGETS     systems to build for, as GOOS/GOARCH with spaces between
#   VERSION     by default from the newest tag, such as v1.2.0, and the commits since
#   MAINTAINER  who the packages name
set -euo pipefail
umask 022

nfpm=$(realpath "$1")
cd "$(dirname "$0")/.."

# A count of commits keeps untagged builds in order for dpkg and rpm.
describe() {
	local tag commits
	tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*' 2>/dev/null) || tag=
	commits=$(git rev-list --count "${tag:+$tag..}HEAD")
	printf %s "${tag:-0.0.0}"
	[ "$commits" = 0 ] || printf +%s.g%s "$commits" "$(git rev-parse --short HEAD)"
	git diff --quiet HEAD || printf +changed
}

if [ -z "${VERSION:-}" ] && ! git rev-parse HEAD >/dev/null 2>&1; then
	echo "dist.sh: this is not a git checkout, so the version is unknown; set VERSION" >&2
	exit 1
fi
version=${VERSION:-$(describe)}
version=${version#v}
if ! [[ $version =~ ^[0-9][0-9A-Za-z.+-]*$ ]]; then
	echo "dist.sh: \"$version\" cannot be the version of a package; set VERSION to one like 1.2.0 or 1.2.0-rc1" >&2
	exit 1
fi
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export MAINTAINER=${MAINTAINER:-The Sluice authors <sluice@example.org>}
export CGO_ENABLED=0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/dist"
go run -trimpath ./internal/cli/manual "$work/shared" "$version"
gzip -9n "$work"/shared/man/*.1

for target in ${TARGETS:-linux/amd64 linux/arm64 darwin/amd64 darwin/arm64}; do
	os=${target%/*} arch=${target#*/}
	name=sluice_${version}_${os}_$arch
	stage=$work/$name
	echo "building $name"
	cp -R "$work/shared" "$stage"
	cp -R LICENSE README.md docs examples "$stage"
	mkdir "$stage/packaging"
	cp -R packaging/prometheus "$stage/packaging"
	GOOS=$os GOARCH=$arch go build -trimpath -ldflags "-s -w -X sluice/internal/cli.release=$version" -o "$stage/sluice" ./cmd/sluice
	if [ "$os" = linux ]; then
		cp -R packaging/systemd packaging/*.env "$stage"
		# The loader has no [Install] section: this link starts it at every boot.
		mkdir "$stage/systemd/sysinit.target.wants"
		ln -s ../sluice-load.service "$stage/systemd/sysinit.target.wants"
		for format in deb rpm; do
			# In both formats a tilde sorts a release candidate ahead of its release.
			STAGE=$stage ARCH=$arch VERSION=${version//-/\~} "$nfpm" package --config packaging/nfpm.yaml --packager $format --target "$work/dist" >/dev/null
		done
	fi
	tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -cf - "$name" | gzip -n >"$work/dist/$name.tar.gz"
done

(cd "$work/dist" && sha256sum sluice* >SHA256SUMS)
rm -rf dist
mv "$work/dist" dist
ls dist
