PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# Jupyter refuses to start as root, as in a container, unless it is told to.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
FAST_MLX := $(if $(filter Linux,$(shell uname -s)),.venv/.fast-mlx)
CREATE := CONDA_OVERRIDE_CUDA= $(CONDA) create --quiet --yes --override-channels --channel conda-forge --prefix
TWO_AT_A_TIME := --numprocesses 2 --dist loadfile --no-loadscope-reorder
ELSEWHERE := colab oldest newest
FRONT_END := $(addprefix tests/,widgets results/test_results.py simit/test_cell.py engines/test_late_and_long_media.py \
	$(patsubst %,magics/test_%.py,arguments bench browser images infer magics map) \
	$(patsubst %,views/test_%.py,embedding_views terminal views))
# The files whose tests are mostly on scripted or tiny models, and brief.
QUICK := $(addprefix tests/,media metrics processes results test_interface.py test_layout.py \
	$(patsubst %,core/test_%.py,files messages_and_text options schemas segments) \
	$(patsubst %,decoding/test_%.py,contexts sampling scheduler thinking) \
	$(patsubst %,engines/%.py,test_conformance_fails test_registry servers/test_fields transformers/test_loader) \
	$(patsubst %,models/%.py,test_window mapping/test_cells mapping/test_map mapping/test_parts attribution/test_parts) \
	$(patsubst %,simit/test_%.py,parts simit tuning) $(patsubst %,magics/test_%.py,arguments flags) \
	analysis/test_evaluate.py views/test_views.py)
unexport PYTHONDONTWRITEBYTECODE
export SKBUILD_CMAKE_DEFINE ?= CMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/llama-cpp.cmake

.PHONY: lab setup lint quick docs test test-all test-vllm test-cuda test-cluster test-gemma-cpp test-quark $(ELSEWHERE:%=test-%) bench binder notebooks screenshot browser servers

lab: .venv/.lab
	$(BIN)/jupyter lab $(AS_ROOT) $(LAB_ARGS) notebooks/01-first-tokens.ipynb

setup: .venv/.all

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The model cache is empty and offline, so a test that needs a download fails here.
quick: lint
	HF_HUB_OFFLINE=1 HF_HOME=$(CURDIR)/.venv/no-models $(BIN)/pytest $(TWO_AT_A_TIME) -m 'not heavy' $(QUICK)

docs: setup
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: lint browser servers .venv/plain/.done .venv/timm/.done .venv/mistral/.done .venv/simit/.done $(FAST_MLX)
	$(BIN)/pytest $(TWO_AT_A_TIME) -m 'not vllm and not cuda and not cluster and not gemma_cpp' --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg notebooks tests

test-all: test $(ELSEWHERE:%=test-%) test-vllm

$(ELSEWHERE:%=test-%): test-%: browser .venv/%/.done
	.venv/$*/bin/python -m pytest $(TWO_AT_A_TIME) -m 'not extras' $(FRONT_END)

test-vllm: setup .venv/vllm/.done
	$(BIN)/pytest -m vllm

test-gemma-cpp: setup
	$(BIN)/pytest -m gemma_cpp tests/engines/gemmacpp

test-cuda: setup
	$(BIN)/pytest -m cuda tests/engines

test-quark: setup .venv/quark/.done
	PYTHONPATH=.venv/quark $(BIN)/pytest tests/engines/transformers/real_quark.py

test-cluster: setup
	$(BIN)/pytest -m cluster tests/models/mapping/test_cluster.py

bench: setup servers .venv/guidance/.done .venv/transformer-lens/.done
	$(BIN)/python -m benchmarks $(ONLY)

binder: browser
	CONDA=$(CONDA) $(BIN)/python -m benchmarks.binder

notebooks: setup
	$(BIN)/python -m docs.tutorials $(ONLY)

screenshot: setup browser
	$(BIN)/python -m docs.screenshot

# The tests drive Chromium: the one on PATH, or else Debian's, or else Playwright's own.
browser: setup
	@{ command -v "$${CHROMIUM:-chromium}" || command -v chromium-browser || command -v google-chrome; } >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
	|| $(BIN)/playwright install chromium

# Real servers for the tests, from conda-forge. Each has a prefix of its own, since their ggml libraries clash.
servers: .venv/llama-server/.done .venv/ollama/.done

.venv/llama-server/.done: PACKAGE := llama.cpp=9222
.venv/ollama/.done: PACKAGE := ollama=0.24.0
.venv/openblas/.done: PACKAGE := libopenblas=0.3.34
.venv/llama-server/.done .venv/ollama/.done .venv/openblas/.done: | $(BIN)/python
	@command -v $(CONDA) >/dev/null || { echo "The tests need micromamba, or CONDA=conda, to install servers."; exit 1; }
	$(CREATE) $(CURDIR)/$(@D) '$(PACKAGE)'
	touch $@

# MLX's Linux wheel brings the reference BLAS, on which one image takes minutes. The tests give it OpenBLAS.
.venv/.fast-mlx: .venv/.all .venv/openblas/.done
	cd .venv/lib/python*/site-packages/mlx_cpu.libs && from=$(CURDIR)/.venv/openblas/lib \
	&& ln -sf "$$from/libopenblas.so.0" libblas-* && ln -sf "$$from/libgfortran.so.5" "$$from/libquadmath.so.0" .
	touch $@

# DETR needs timm, which needs torchvision and a newer torch. The other tests run without them, as a plain install does.
.venv/timm/.done: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) torch==2.14.1 torchvision==0.29.1 timm
	touch $@

# With mistral-common, transformers loads Mistral's tokenizers in another way. It is kept apart, since it pins an older numpy.
.venv/mistral/.done: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) mistral-common==1.13.1 tiktoken pydantic-extra-types pycountry
	touch $@

# SIMIT's authors' own package (1 MB), which the tests compare with.
.venv/simit/.done: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) simit==0.1.1
	touch $@

# AMD Quark, and what it needs that the tests do not. It pins an older onnx than nbkit's.
.venv/quark/.done: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) amd-quark==0.13 gguf ninja onnxscript onnxslim zstandard
	touch $@

.venv/plain/.done: pyproject.toml constraints.txt | $(BIN)/python
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt . ipykernel
	touch $@

# Other Pythons. nbkit goes in as a user would install it, with nothing pinned, and the last step fails if that replaced a pin.
.venv/colab/.done: PACKAGE := python=3.13
.venv/oldest/.done: PACKAGE := python=3.10 pytorch-cpu=2.6
.venv/newest/.done: PACKAGE := python=3.15
$(ELSEWHERE:%=.venv/%/.done): .venv/%/.done: pyproject.toml tests/environments/%.txt .venv/wheels/.done
	test -x $(@D)/bin/python || $(CREATE) $(CURDIR)/$(@D) pip $(PACKAGE)
	$(@D)/bin/python -m pip install --quiet --requirement tests/environments/$*.txt
	$(@D)/bin/python -m pip install --quiet --find-links .venv/wheels --editable '.[llama-cpp,simit,test]'
	$(@D)/bin/python -m pip install --no-index --no-deps --requirement tests/environments/$*.txt --dry-run --quiet
	touch $@

# This wheel suits every Python, so it is compiled once.
.venv/wheels/.done: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --constraint constraints.txt --wheel-dir $(@D) llama-cpp-python
	touch $@

# A peer for the benchmarks. It pins an older llguidance than nbkit's.
.venv/guidance/.done: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) guidance==0.3.1 guidance-stitch==0.1.5 llguidance==1.5.0
	touch $@

# Another. It needs an older transformers than nbkit's.
.venv/transformer-lens/.done: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) transformer-lens==4.5.0 'transformers==5.23.*' \
	beartype einops fancy-einsum jaxtyping wadler-lindig typeguard datasets dill multiprocess xxhash
	touch $@

.venv/vllm/.done: | $(BIN)/python
	$(BIN)/python tests/support/install_vllm.py $(@D)
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "nbkit needs Python 3.10 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/.lab: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[lab,simit]'
	touch $@

# llama-cpp-python compiles for some minutes the first time; pip keeps the wheel.
.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[all,dev]'
	touch $@ .venv/.lab
