LINT_VERSION := v2.15.0
LINT := $(CURDIR)/.bin/golangci-lint-$(LINT_VERSION)/golangci-lint
VET := $(CURDIR)/.bin/keelsonvet

# Tools and benchmark peers live in modules of their own, out of users' dependencies.
MODULES := $(patsubst %/go.mod,%,$(shell find . -name go.mod -not -path '*/testdata/*' -not -path './.bin/*' | sort))

.PHONY: run billing test lint generate soak bench

run: ## Start the orders example
	@go build -o .bin/orders ./examples/orders
	@exec .bin/orders $(ARGS)

billing: ## Start the billing example on a temporary PostgreSQL server, which must be installed
	@cd examples/billing && go build -o $(CURDIR)/.bin/billing ./cmd/billing-dev
	@exec .bin/billing $(ARGS)

test: ## Run every test, with the race detector
	@set -e; for module in $(MODULES); do (cd $$module && go test -race -timeout 20m ./...); done

lint: $(LINT) ## Run golangci-lint, go vet and keelsonvet
	go build -o $(VET) ./analyzers/cmd/keelsonvet
	@set -e; for module in $(MODULES); do \
		echo "lint $$module"; \
		(cd $$module && $(LINT) run --config $(CURDIR)/.golangci.yml ./... && go vet ./... && go vet -vettool=$(VET) ./...); \
	done

generate: ## Regenerate the protobuf code
	cd .tools && go run ./generate ..

soak: ## Run the long tests: a million model steps, kills and rollouts of the bus, orders and the fleet on a failing cluster, and billing through outages
	KEELSON_SOAK=1 go test -count=1 -p 1 -timeout 30m -v -run Soak ./lifecycle ./modules/bus/natsbus ./examples/orders/...
	cd examples/billing && KEELSON_SOAK=1 go test -count=1 -timeout 30m -v -run Soak .

bench: ## Compare with the peers; ARGS may name rows
	cd examples/compare && go run . $(ARGS)

$(LINT):
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
