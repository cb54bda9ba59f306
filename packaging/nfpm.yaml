# The .deb and the .rpm. dist.sh sets the variables, and runs nfpm from the project's root.
name: sluice
arch: ${ARCH}
version: ${VERSION}
version_schema: none
release: "1"
section: net
priority: optional
maintainer: ${MAINTAINER}
license: Apache-2.0
description: |-
  Firewall for a fleet of Linux machines
  Sluice compiles one policy for every machine of a fleet, and rolls changes
  out so that nothing passes on the way that both the old and the new policy
  deny. This package holds the server, the agent and the commands. Installing
  it filters nothing.
recommends:
  - ca-certificates
umask: 0o022
contents:
  - {src: "${STAGE}/sluice", dst: /usr/bin/sluice, expand: true}
  - {src: packaging/systemd/*.service, dst: /usr/lib/systemd/system/}
  - {src: ../sluice-load.service, dst: /usr/lib/systemd/system/sysinit.target.wants/sluice-load.service, type: symlink, file_info: {mode: 0o777}}
  - {dst: /etc/sluice, type: dir, file_info: {mode: 0o755}}
  - {src: packaging/agent.env, dst: /etc/sluice/agent.env, type: config|noreplace}
  - {src: packaging/server.env, dst: /etc/sluice/server.env, type: config|noreplace, file_info: {mode: 0o600}}
  - {src: "${STAGE}/man/*.1.gz", dst: /usr/share/man/man1/, expand: true}
  - {src: "${STAGE}/completions/sluice.bash", dst: /usr/share/bash-completion/completions/sluice, expand: true}
  - {src: "${STAGE}/completions/sluice.fish", dst: /usr/share/fish/vendor_completions.d/sluice.fish, expand: true}
  - {src: "${STAGE}/completions/_sluice", dst: /usr/share/zsh/vendor-completions/_sluice, expand: true, packager: deb}
  - {src: "${STAGE}/completions/_sluice", dst: /usr/share/zsh/site-functions/_sluice, expand: true, packager: rpm}
  - {src: README.md, dst: /usr/share/doc/sluice/README.md}
  - {src: docs, dst: /usr/share/doc/sluice/docs, type: tree}
  - {src: examples, dst: /usr/share/doc/sluice/examples, type: tree}
  - {src: packaging/prometheus, dst: /usr/share/doc/sluice/packaging/prometheus, type: tree}
  - {src: LICENSE, dst: /usr/share/doc/sluice/copyright}
scripts:
  postinstall: packaging/scripts/postinstall
  preremove: packaging/scripts/preremove
  postremove: packaging/scripts/postremove
rpm:
  buildhost: localhost
