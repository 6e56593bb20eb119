PYTHON ?= python3

.PHONY: demo docs test test-full lint fuzz sanitize platforms bench bench-aev bench-keops bench-pairs bench-pruning bench-solves
.PHONY: bench-cores bench-frameworks bench-inline bench-ops bench-distributed bench-r

# Each job has its own environment, made on first use and again when the dependencies change.
# torchani's vectors need none of its large dependencies.
.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable '.[$*]'
	$(if $(filter demo docs fuzz,$*),,.venv-$*/bin/python -m pip install --quiet --no-deps torchani==2.9.0)
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python examples/colour_density.py $(ARGS)

# It redraws the pictures of docs/gallery.md.
.PHONY: gallery
gallery: $(patsubst examples/%.py,gallery-%,$(shell grep -lE '^save|savefig' examples/[a-z]*.py))

gallery-%: .venv-test/ready
	.venv-test/bin/python examples/$*.py --output docs/pictures/$*.webp $(ARGS)

# Hundreds of tests start an interpreter, which may not be allowed to write bytecode.
test: .venv-test/ready
	.venv-test/bin/python -m compileall -q src tests
	.venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

test-full: .venv-test/ready
	KERNFOLD_TEST_EMULATOR=1 .venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 8 -m '' $(ARGS)
	$(MAKE) platform-windows FULL=1 ARGS=

# Two at a time, the longest first.
platforms: .venv-test/ready
	$(MAKE) --jobs 2 --keep-going --output-sync=target ARGS= $(addprefix platform-,arm windows without-avx r workflow)

platform-%: .venv-test/ready
	tools/platforms/$*.sh .venv-test/bin/python .platforms/$* $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/mypy --platform win32 --cache-dir .mypy_cache/win32
	.venv-test/bin/lint-imports

# The variable keeps the theme from advertising its successor.
docs: .venv-docs/ready
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build --strict $(ARGS)

# Ten minutes for each harness. ARGS go to libFuzzer, as in ARGS=-max_total_time=60.
fuzz: $(addprefix fuzz-,formulas stored)

fuzz-%: .venv-fuzz/ready
	.venv-fuzz/bin/python tools/fuzz/run.py $* build/fuzz -max_total_time=600 $(ARGS)

# It needs a GPU, a torch for CUDA in the environment, and compute-sanitizer from NVIDIA's toolkit.
sanitize: .venv-test/ready
	for tool in memcheck initcheck racecheck; do .venv-test/bin/python tools/sanitize.py $$tool $(ARGS) || exit; done

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ARGS)

bench-solves: .venv-bench/ready
	.venv-bench/bin/python benchmarks/solves.py $(ARGS)

bench-pruning: .venv-bench/ready
	.venv-bench/bin/python benchmarks/pruning.py $(ARGS)

bench-cores: .venv-bench/ready
	.venv-bench/bin/python benchmarks/tensor_cores.py $(ARGS)

bench-ops: .venv-bench/ready
	.venv-bench/bin/python benchmarks/ready_made.py $(ARGS)

bench-pairs: .venv-test/ready
	.venv-test/bin/python benchmarks/pair_sets.py $(ARGS)

bench-frameworks: .venv-test/ready
	.venv-test/bin/python benchmarks/frameworks.py $(ARGS)

bench-aev: .venv-test/ready
	.venv-test/bin/python benchmarks/aev.py $(ARGS)

bench-inline: .venv-test/ready
	.venv-test/bin/python benchmarks/inline.py $(ARGS)

bench-keops: .venv-test/ready
	.venv-test/bin/python benchmarks/keops_costs.py $(ARGS)

bench-distributed: .venv-test/ready
	.venv-test/bin/python benchmarks/distributed.py $(ARGS)

bench-r: .venv-test/ready
	tools/platforms/r.sh .venv-test/bin/python .platforms/r bench
