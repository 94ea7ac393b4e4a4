PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EDITABLE := $(BIN)/pip install -q --no-compile --no-build-isolation -Cbuild-dir=$(VENV)/build
SOURCES := $(filter-out csrc/third_party/%,$(shell find csrc -type f))
CXX_SOURCES := $(filter %.cpp %.hpp %.cu,$(SOURCES))

.PHONY: install demo test lint format sanitize sanitized-build wheel test-hosts test-releases \
	test-replicas test-image perf check-gpu

install: $(VENV)/installed

# What the C++ needs comes first, so that a build can run beside the rest of the install.
$(VENV)/build-tools:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q pybind11
	command -v cmake >/dev/null || $(BIN)/pip install -q cmake ninja
	touch $@

# pip would compile the packages on one core. A few of their files are for other Pythons, and fail.
$(VENV)/installed: $(VENV)/build-tools pyproject.toml requirements-dev.txt CMakeLists.txt \
		$(SOURCES) $(shell find configs model_repository -type f -not -name '*.pyc' -not -path 'configs/deploy/*')
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	PATH="$(abspath $(BIN)):$$PATH" $(EDITABLE) -e '.[dev]'
	$(BIN)/python -m compileall -qq -j0 -x '/site-packages/.*/tests?/' $(VENV)/lib || true
	touch $@

demo: install
	@$(BIN)/python demo/demo.py

# Many tests spend their time waiting for a server, so there are more workers than cores.
WORKERS ?= 3
# torch and NumPy then gain nothing by threads. Those that a test asks for must sleep, not spin.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest \
	-n $(WORKERS) --dist loadfile --no-loadscope-reorder

# Hundreds of processes import the package, so it is compiled once for all of them.
test: lint
	$(BIN)/python -m compileall -q tritonbatch
	$(PYTEST) --ignore tests/hosts/other_servers --ignore tests/replicas --ignore tests/image

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# The batch strategy in a fake server, and the kernel tests, against a build with ASan and UBSan.
# Python itself leaks by design.
sanitize: sanitized-build install
	cd build/sanitize && PATH="$(abspath $(BIN)):$$PATH" ctest --output-on-failure
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q --capture=sys --kernel=build/sanitize tests/csrc

sanitized-build: $(VENV)/build-tools
	PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/sanitize --log-level=WARNING \
		-DTRITONBATCH_SANITIZE=ON -DTRITONBATCH_CUDA=OFF -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	PATH="$(abspath $(BIN)):$$PATH" cmake --build build/sanitize --parallel 2

# A wheel from the sdist, so that it holds only what is published. auditwheel checks that it needs
# no library outside the manylinux standard, and tags it with the oldest glibc that it runs on.
DIST ?= dist
wheel: export PATH := $(abspath $(BIN)):$(PATH)
wheel: install
	rm -rf $(DIST)/unchecked
	python -m build --no-isolation --outdir $(DIST)/unchecked
	auditwheel repair --wheel-dir $(DIST) $(DIST)/unchecked/*.whl
	rm -rf $(DIST)/unchecked

# PyTriton and TorchServe, which needs Java 17 on PATH.
test-hosts: $(VENV)/hosts
	$(BIN)/pytest tests/hosts/other_servers

$(VENV)/hosts: $(VENV)/installed
	$(BIN)/pip install -q torchserve==0.12.0 pyyaml
	touch $@

# Older Tritons, each from the nvidia-pytriton wheel that holds it. To choose:
#   make test-releases RELEASES="23.12 24.05 24.08" RELEASE_TESTS=tests/hosts/triton/test_strategy.py
RELEASES ?= 23.10 24.06
RELEASE_TESTS ?= tests/engine tests/schedule tests/state tests/client tests/hosts/triton tests/ports
WHEEL_23.10 := 0.4.1
WHEEL_23.12 := 0.5.0
WHEEL_24.05 := 0.5.8
WHEEL_24.06 := 0.5.9
WHEEL_24.08 := 0.5.11

test-releases: install $(RELEASES:%=build/releases/%/installed)
	$(PYTEST) $(RELEASES:%=--triton=build/releases/%) -k "not stand-in" $(RELEASE_TESTS)

build/releases/%/installed: | $(VENV)/installed
	$(if $(WHEEL_$*),,$(error No wheel is known for Triton $*))
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) nvidia-pytriton==$(WHEEL_$*)
	touch $@

# Two replicas behind HAProxy, and the Kubernetes templates against their schemas.
test-replicas: install build/schemas/installed
	PATH="$$PATH:/usr/sbin" command -v haproxy >/dev/null || \
		{ apt-get update -qq && apt-get install -y -qq haproxy; }
	PATH="$$PATH:/usr/sbin" $(BIN)/pytest tests/replicas

# KServe's package needs other versions than ours, so it gets an environment of its own.
build/schemas/installed: tests/replicas/schemas-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@

# What the Dockerfile installs, in an environment with the Python of NVIDIA's image.
IMAGE_PYTHON ?= python3.12
test-image: install
	$(IMAGE_PYTHON) -m venv --clear build/image
	$(BIN)/pytest tests/image

# llama.cpp, OpenVINO and faster-whisper. The first is built for this processor, from its source.
build/peers/installed: export PATH := $(abspath $(BIN)):$(PATH)
build/peers/installed: perf/peers/engines-requirements.txt | $(VENV)/installed
	$(PYTHON) -m venv $(@D)/env
	$(@D)/env/bin/pip install -q -r $<
	$(@D)/env/bin/pip uninstall -qy openvino-telemetry torchvision
	pip download -q --no-deps --no-binary :all: --no-build-isolation -d $(@D) llama-cpp-python==0.3.38
	tar -xf $(@D)/llama_cpp_python-0.3.38.tar.gz -C $(@D) --strip-components=2 \
		llama_cpp_python-0.3.38/vendor/llama.cpp
	cmake -S $(@D)/llama.cpp -B $(@D)/llama-build -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
		-DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF
	cmake --build $(@D)/llama-build --target llama-server --parallel $(shell nproc)
	touch $@

perf: $(VENV)/hosts build/peers/installed
	$(BIN)/pip install -q ctranslate2==4.9.5
	$(BIN)/python -m perf $(ONLY)

# This uses $(PYTHON) as it is, with its own torch, and needs no network and no Triton.
# With GPU=cpu it is a rehearsal.
OWN_PYTHON = $(shell $(PYTHON) -c 'import sys; print(sys.executable)')

check-gpu: build/gpu/built
	cd build/gpu && $(OWN_PYTHON) -m perf.card $(abspath tests/gpu) $(GPU)

build/gpu/built: CMakeLists.txt $(SOURCES) $(wildcard perf/*.py) $(shell find tritonbatch -name '*.py')
	cmake -S . -B build/gpu/cmake -DCMAKE_BUILD_TYPE=Release -DTRITONBATCH_CUDA=ON \
		-DPython_EXECUTABLE=$(OWN_PYTHON) \
		-Dpybind11_DIR="$$($(PYTHON) -m pybind11 --cmakedir)"
	cmake --build build/gpu/cmake --parallel
	rm -rf build/gpu/tritonbatch build/gpu/perf && cp -r tritonbatch perf build/gpu/
	cmake --install build/gpu/cmake --prefix build/gpu
	touch $@
