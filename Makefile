# Programs that the tests lack are unpacked here. Nothing is installed on the system.
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/sluice-tools
LINT_VERSION := v2.15.0
LINT := $(TOOLS)/golangci-lint-$(LINT_VERSION)/golangci-lint
NFPM_VERSION := v2.48.0
NFPM := $(TOOLS)/nfpm-$(NFPM_VERSION)/nfpm
# The checks use the tests' flags, so that everything is compiled once.
RACE := GOFLAGS="$(GOFLAGS) -race"

export PATH := $(PATH):$(TOOLS)/bin:/usr/sbin:/sbin
export SLUICE_TOOLS := $(TOOLS)

.PHONY: bench build dist test lint tools simulate chaos swarm imports fuzz

build:
	CGO_ENABLED=0 go build -trimpath -o bin/sluice ./cmd/sluice

# Archives and packages for every target, in dist/.
dist: $(NFPM)
	packaging/dist.sh $(NFPM)

$(NFPM):
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

# Tests with real processes mostly wait, so more of them run at once than there may be cores.
test:
	$(MAKE) -j2 tools lint
	$(RACE) go test -count=1 -parallel 4 -timeout 12m ./...

lint: $(LINT)
	$(RACE) go vet ./...
	$(RACE) $(LINT) run ./...

tools:
	scripts/tools.sh $(TOOLS)

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

# A million rollout schedules.
simulate:
	GOGC=400 go test ./internal/rollout -run GuaranteesHold -v -count=1 -timeout 0 -scenarios 1000 -schedules 1000

# About five minutes of faults.
chaos: tools
	go test ./cmd/sluice -run Chaos -v -count=1 -parallel 1 -timeout 30m -chaos-seeds 3 -chaos-rounds 5

# A hundred real agents of one template, some of which die in a rollout.
swarm: tools
	go test ./cmd/sluice -run MachinesOfATemplate -v -count=1 -timeout 0 -machines 100

# Every imported configuration, and random ones, beside the real Shorewall and ufw.
imports: tools
	go test ./cmd/sluice -run 'Imports' -count=1 -timeout 0 -all-imports -random-imports 100

FUZZTIME ?= 30s
fuzz:
	@set -e; for package in $$(go list ./...); do \
		for target in $$(go test $$package -list '^Fuzz' | grep '^Fuzz'); do \
			go test $$package -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 0x; \
		done; \
	done

# Sluice beside its peers, as in docs/performance.md. For example: make bench BENCH='-rows edit -scale 0.1'
bench: build tools
	go run ./cmd/bench $(BENCH)
