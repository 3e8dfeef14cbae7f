PYTHON ?= python3
VENV ?= .venv
# The releases that the catalogue's and the tests' expectations were measured on.
PINS ?= torch==2.13.0 pytorch-lightning==2.6.6 transformers==5.27.1 accelerate==1.16.0
BIN := $(VENV)/bin
EXTRA := $(abspath $(VENV))/extra/site-packages
# A CUDA build of torch that needs no GPU, in a venv for each release. TORCH= names one release, or `newest`.
STAND_IN := tests/cuda_stand_in
STAND_INS := $(abspath $(VENV))/stand-in
STAND_IN_LATEST := 2.16.0
STAND_IN_RELEASES := $(or $(TORCH),2.14.1 $(STAND_IN_LATEST))
STAND_IN_SOURCES := $(wildcard $(addprefix $(STAND_IN)/,*.py *.h *.txt cuda cuda/* nccl nccl/*))
# The tests start thousands of Pythons. Without cached bytecode, each would compile the same files again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-exhaustive test-gpu test-releases record record-reports endurance lint bench install
.PHONY: stand-in test-stand-in test-stand-in-quick

demo: install
	$(BIN)/hangproof repros --verbose log_dir_rank_zero

# Three at a time, as many tests wait for a limit to run out.
test: install
	$(BIN)/pytest -n 3 --dist worksteal -m "not (slow or exhaustive or releases)"

test-full: install
	$(BIN)/pytest -n 3 --dist worksteal -m "slow and not (exhaustive or releases)"

test-exhaustive: install $(EXTRA)
	$(BIN)/pytest -n 2 -m exhaustive
	PYTHONPATH=$(EXTRA) $(BIN)/pytest -m exhaustive -k 'zero3 or deepspeed'

# Without ONLY, the runs of tests that no longer exist go too.
record: install $(EXTRA)
	$(if $(ONLY),,rm -rf tests/judge/recorded)
	PYTHONPATH=$(EXTRA) $(BIN)/pytest tests/judge -m replay --record=runs $(ONLY)

record-reports: install
	$(BIN)/pytest tests/judge -m replay --record=reports $(ONLY)

test-gpu: install
	$(BIN)/hangproof doctor
	$(BIN)/pytest -m "gpu or multigpu"

test-stand-in: $(STAND_IN_RELEASES:%=$(STAND_INS)/%/built)
	status=0; for release in $(STAND_IN_RELEASES); do \
		echo "On the stand-in, with torch $$release:"; \
		PATH="$(STAND_INS)/$$release/bin:$$PATH" pytest -m "gpu or multigpu" --hangproof-require-gpus $(ONLY) || status=1; \
	done; exit $$status

# 2.14.1 has both of torch's NCCL classes: the older as `nccl`, and the newer as `nccl2`.
test-stand-in-quick: $(STAND_INS)/$(or $(TORCH),2.14.1)/built
	PATH="$(<D)/bin:$$PATH" pytest tests/gpu -m "(gpu or multigpu) and not (slow or exhaustive)" --hangproof-require-gpus

test-releases: install
	$(BIN)/pytest -m releases $(ONLY)

endurance: install
	$(BIN)/pytest endurance $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

install: $(VENV)/installed

# Most of the installed files are never imported, so they are compiled on first use.
$(VENV)/installed: pyproject.toml Makefile harness/hangproof.pth
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable '.[lightning,dev]'
	touch $@

# Apart from the rest, as Transformers and Accelerate would import it in every test.
$(EXTRA): | install
	$(BIN)/pip install --quiet pydantic
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --target $@ deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo

stand-in: $(STAND_INS)/$(or $(TORCH),$(STAND_IN_LATEST))/built

$(STAND_INS)/%/built: $(STAND_IN_SOURCES) $(STAND_INS)/headers/installed $(VENV)/installed
	rm -f $@
	$(BIN)/python $(STAND_IN)/build.py $* $(@D) $(STAND_INS)/headers
	touch $@

# A phony prerequisite, so that the index is asked every time.
$(STAND_INS)/newest/built: install

$(STAND_INS)/headers/installed: $(STAND_IN)/requirements-headers.txt | install
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	rm -r $(@D)/nvidia/*/lib
	touch $@
