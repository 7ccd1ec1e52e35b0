# Servers run as local Java processes unless ZKLOCK_TEST_IMAGE or ZKLOCK_TEST_BACKEND says otherwise.
ifndef ZKLOCK_TEST_IMAGE
export ZKLOCK_TEST_BACKEND ?= local
endif

CLOCK = libfaketime
PEERS = default-jdk-headless libcurator-recipes-java python3-kazoo
STORES = etcd-server etcd-client redis-server postgresql pgbouncer protobuf-compiler libprotobuf-dev
SECURITY = libnss-wrapper openssl libkrb5-dev libclang-dev pkg-config krb5-kdc krb5-admin-server krb5-user
# The releases that stored formats 1 and 2.
RELEASED = fceec14 963502c
EXAMPLES = bank controller ported_service axum_service tested_service 'any_store local'
WITH_CONDA = scripts/with-conda.sh kube-apiserver=kubernetes-server kube-scheduler=kubernetes-server \
	kubectl=kubernetes-client consul=consul --
# The `locks` tests that run on `sim::ZooKeeper`. They mostly wait, so many run at once.
LOCKS_ON_SIM = --test locks -- --test-threads=16 $(addprefix --skip=,$(file <tests/locks/real-only.txt))
# What `make chaos` strikes.
STORE = zookeeper
ON_CONDA = $(filter consul kubernetes,$(STORE))

.PHONY: demo deps test test-quick test-waiting test-busy test-conda sim chaos compat api fuzz bench package

demo:
	@scripts/install-deps.sh
	cargo run --package zklock-testcontainers --example demo $(if $(filter local,$(ZKLOCK_TEST_BACKEND)),--no-default-features)

deps:
	@scripts/install-deps.sh $(PEERS) $(STORES) $(SECURITY) $(CLOCK) debian-archive-keyring
	@scripts/fetch-peers.sh

test: deps
	cargo test --workspace --all-features --no-run
	@$(MAKE) --no-print-directory --jobs=2 --keep-going test-waiting test-busy

# What needs no server.
test-quick:
	cargo test --features sim --lib --test sim -- --test-threads=8 --skip scripts_get_the_same
	@ZKLOCK_TEST_SERVER=sim cargo test --features sim $(LOCKS_ON_SIM)
	cargo run --features sim --example tested_service

# These two run side by side. Cargo is not to join make's jobs.
test-waiting:
	MAKEFLAGS= cargo test --workspace --all-features --test slow -- long_waits::

test-busy:
	MAKEFLAGS= cargo test --workspace --all-features --no-fail-fast -- --skip long_waits::
	@MAKEFLAGS= ZKLOCK_TEST_SERVER=sim cargo test --workspace --all-features $(LOCKS_ON_SIM)
	for example in $(EXAMPLES); do "$${CARGO_TARGET_DIR:-target}/debug/examples/"$$example || exit; done

test-conda: deps
	$(WITH_CONDA) cargo test --workspace --all-features --test conda

sim:
	@cargo run --quiet --profile sim --features sim --bin sim-campaign

chaos:
ifeq ($(STORE),zookeeper)
	@scripts/install-deps.sh
	cargo test --test chaos -- --exact the_promises_hold_under_faults --nocapture
else
	@$(MAKE) --no-print-directory deps
	ZKLOCK_CHAOS_STORE=$(STORE) $(if $(ON_CONDA),$(WITH_CONDA)) cargo test --workspace --all-features \
		--test $(if $(ON_CONDA),conda,stores) -- --exact the_promise_holds_under_faults --nocapture
endif

compat: deps
	for release in $(RELEASED); do scripts/build-released.sh $$release || exit; done
	$(WITH_CONDA) cargo test --workspace --all-features --test compat

api:
	scripts/list-api.sh

fuzz:
	scripts/fuzz.sh

bench:
	@scripts/install-deps.sh $(PEERS)
	cargo bench --bench peers

package: deps
	scripts/check-package.sh
