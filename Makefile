PYTHON ?= python3
BIN := .venv/bin
NEWEST := .venv/newest
GENERATOR := .venv/generator
PYTEST := pytest --numprocesses 2 --dist worksteal

.PHONY: install demo docs test test-rest test-all test-newest lint torch bytecode bench bench-libraries bench-service gpu-bundle gpu-rehearsal lock programs

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tunery needs Python 3.11 or later: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || .ci/install-packages python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --requirement requirements.lock --editable .
	@touch $@

# Not in the lock, which would choose between its CPU and CUDA builds for everyone.
torch: install
	@$(BIN)/uv pip show --quiet --python .venv torch || $(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0

demo: install
	$(BIN)/python examples/demo.py

docs: torch
	$(BIN)/python -m docs.tools.generate
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

programs: $(GENERATOR)/bin/openapi-python-client
	@missing=$$(for name in redis-server chromium curl g++ git openssl pgbouncer; do PATH=$$PATH:/usr/sbin command -v $$name >/dev/null || echo $$name; done; \
		command -v qemu-aarch64 >/dev/null || echo qemu-user; \
		command -v aarch64-linux-gnu-gcc >/dev/null || echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross; \
		command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || echo postgresql); \
		[ -z "$$missing" ] || .ci/install-packages --no-install-recommends $$missing
	@.ci/install-validators

# In an environment of its own, since it wants an older Typer.
$(GENERATOR)/bin/openapi-python-client: | install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(GENERATOR)
	$(BIN)/uv pip install --quiet --python $(GENERATOR) openapi-python-client==0.29.1

# The tests start hundreds of processes, and some machines forbid each to cache its bytecode.
bytecode: install
	@$(BIN)/python -m compileall -q client api worker models backends db scheduler_rules emulator core

test: torch programs bytecode
	$(BIN)/$(PYTEST) $(ARGS)

test-rest: torch programs bytecode
	$(BIN)/$(PYTEST) --rest $(ARGS)

test-all: torch programs bytecode
	$(BIN)/$(PYTEST) --thorough --all-gpus --cases 60 $(ARGS)

# What `pip install` gives a user today, where the lock gives what it gave once. None of these needs PyTorch.
test-newest: install programs bytecode
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(NEWEST)
	$(BIN)/uv pip install --quiet --python $(NEWEST) --compile-bytecode --upgrade --exact \
		--editable '.[cuda,onnx]' --group dev
	$(NEWEST)/bin/$(PYTEST) $$(grep -v '^#' tests/newest.txt) $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases docs/tools
	$(BIN)/lint-imports

bench-libraries: torch
	$(BIN)/uv pip install --quiet --python .venv --constraint requirements.lock --group bench

bench: torch
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.cpu $(ARGS)

# bench-models, bench-search, bench-replay, and so on.
bench-%: bench-libraries
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.$* $(ARGS)

bench-service: install programs
	$(BIN)/python -m benchmarks.service

gpu-bundle: install
	$(BIN)/python -m benchmarks.gpu.pack $(PACK)

# The stand-in driver emulates whole grids, so it packs their small twins.
gpu-rehearsal: install
	$(BIN)/python -m benchmarks.gpu.pack --workloads tests/workloads/check --top 2 --sizes 1 37 \
		--python $$($(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")') \
		--machine $$(uname -m) --output dist/gpu-rehearsal.pyz $(PACK)
	$(PYTHON) dist/gpu-rehearsal.pyz --rehearse --output dist/rehearsal.json

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra cuda --extra onnx --group dev pyproject.toml --output-file requirements.lock
