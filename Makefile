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
EXAMPLE_DIR = "$${CARGO_TARGET_DIR:-target}"/debug/examples
WITH_CONDA = scripts/with-conda.sh kube-apiserver=kubernetes-server kube-scheduler=kubernetes-server \
	kubectl=kubernetes-client consul=consul --
# The `locks` tests that run on `sim::ZooKeeper`. They mostly wait, so many run at once.
LOCKS_ON_SIM = --test locks -- --test-threads=16 $(addprefix --skip=,$(file <tests/locks/real-only.txt))
# How many lanes of `make test` run at a time.
LANES = 3
# Cargo is not to join make's jobs.
TEST = MAKEFLAGS= cargo test --workspace --all-features --no-fail-fast
NICE = nice -n 7
# An option for each test and each program whose tests a plain `cargo test` would run, such as `--test=locks`.
TEST_TARGETS = $(or $(shell cargo metadata --no-deps --format-version 1 | python3 -c 'import json, sys; \
	print(*("--%s=%s" % (t["kind"][0], t["name"]) for p in json.load(sys.stdin)["packages"] for t in p["targets"] \
	if t["test"] and t["kind"] != ["lib"]))'),$(error cannot list the test binaries))
# It keeps 10,000 holds at the default timeout. Beside the lanes, a small machine can get so slow that they run out.
ALONE = crowds
# These spend most of their time waiting for timeouts.
WAITING = cli ensemble interop kit limits manual program security stores telemetry
SIM_ON_THE_REAL_CLOCK = zookeeper:: scripts_get_the_same on_the_real_clock
# What `make chaos` strikes.
STORE = zookeeper
ON_CONDA = $(filter consul kubernetes,$(STORE))

.PHONY: demo deps test test-quick test-busy test-waiting test-light test-conda
.PHONY: sim chaos compat api fuzz bench package

demo:
	@scripts/install-deps.sh
	cargo run --package zklock-testcontainers --example demo $(if $(filter local,$(ZKLOCK_TEST_BACKEND)),--no-default-features)

deps:
	@scripts/install-deps.sh $(PEERS) $(STORES) $(SECURITY) $(CLOCK) debian-archive-keyring
	@scripts/fetch-peers.sh

test: deps
	cargo test --workspace --all-features --no-run
	@failed=0; \
	$(TEST) --test $(ALONE) || failed=1; \
	$(MAKE) --no-print-directory --jobs=$(LANES) --keep-going --output-sync=target test-busy test-waiting test-light || failed=1; \
	exit $$failed

# What needs no server.
test-quick:
	cargo test --features sim --lib --test sim -- --test-threads=8 --skip scripts_get_the_same
	@ZKLOCK_TEST_SERVER=sim cargo test --features sim $(LOCKS_ON_SIM)
	cargo run --features sim --example tested_service

# The lanes of `make test`. Each runs its binaries one after another, and goes on after one that fails. Only two lanes
# compete for the processor: with more of them than cores, servers starve and leases run out.

# What loads the machine, and every binary that no other lane names.
test-busy:
	$(TEST) $(filter-out $(addprefix --test=,$(ALONE) $(WAITING) sim),$(TEST_TARGETS)) -- --skip long_waits::

test-waiting:
	@failed=0; \
	$(TEST) --lib $(addprefix --test=,$(WAITING)) || failed=1; \
	$(TEST) --test sim -- $(SIM_ON_THE_REAL_CLOCK) || failed=1; \
	ZKLOCK_TEST_SERVER=sim $(TEST) $(LOCKS_ON_SIM) || failed=1; \
	$(TEST) --doc || failed=1; \
	for example in $(EXAMPLES); do $(EXAMPLE_DIR)/$$example || failed=1; done; \
	exit $$failed

# The long waits, which hardly use the processor, and then the tests in virtual time, which do not mind waiting for it.
# At the lowest priority, one of those could starve for so long that its watchdog would end it.
test-light:
	@failed=0; \
	$(TEST) --test slow -- long_waits:: || failed=1; \
	$(NICE) env $(TEST) --test sim -- --test-threads=3 $(addprefix --skip=,$(SIM_ON_THE_REAL_CLOCK)) || failed=1; \
	exit $$failed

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
