# Each target installs the system packages that it lacks, builds what it needs, and runs it.
# CMAKE_ARGS are passed to CMake: make demo CMAKE_ARGS=-DSHARDGRAD_CUDA=OFF
BUILD := build/release
# How many tests run at once.
JOBS ?= $(shell nproc 2>/dev/null || echo 1)
# With these, clones in different folders share what ccache holds.
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1

.PHONY: finetune demo test test-large sanitize lint lint-all embedding fuzz bench sweep \
  bench-llm benchmark-programs gpu-budget gpu-check clean

# make demo ARGS="--devices 3 --parallel tensor"
demo:
	scripts/install_packages.sh build demo
	scripts/install_cudnn_frontend.sh
	cmake --preset release $(CMAKE_ARGS)
	cmake --build --preset release --target train_mlp
	$(BUILD)/examples/train_mlp $(ARGS)

# make finetune TEXT=book.txt ARGS="--lora 8". MODEL is a name on Hugging Face, or a folder.
finetune: export MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
finetune:
	@test -f "$$TEXT" || { echo "Name a text file, as in: make finetune TEXT=book.txt" >&2; exit 2; }
	scripts/install_packages.sh build fetch
	scripts/install_cudnn_frontend.sh
	cmake --preset release $(CMAKE_ARGS)
	cmake --build --preset release --target llm $(if $(findstring gpu,$(ARGS)),llm_gpu)
	folder=$$(scripts/fetch_model.sh "$$MODEL") && \
	  $(BUILD)/examples/llm finetune $(ARGS) -- "$$folder" "$$TEXT"

test:
	scripts/install_packages.sh build test
	scripts/install_cudnn_frontend.sh
	cmake --preset release $(CMAKE_ARGS)
	cmake --build --preset release
	ctest --preset release -j $(JOBS)

# The tests of tensors past 2^31 elements. They need 5 GB of memory.
test-large:
	scripts/install_packages.sh build test
	cmake --preset release $(CMAKE_ARGS)
	cmake --build --preset release --target test_ops
	$(BUILD)/tests/test_ops --no-skip --test-suite=large

# For a part: make sanitize SANITIZERS=asan SUITES="backends ops". See docs/safety.md.
SANITIZERS ?= asan tsan
sanitize:
	scripts/install_packages.sh build test sanitize
	set -e; for preset in $(SANITIZERS); do \
	  cmake --preset $$preset $(CMAKE_ARGS); \
	  cmake --build --preset $$preset $(if $(SUITES),--target $(SUITES:%=test_%)); \
	  ctest --preset $$preset -j $(JOBS) \
	    $(if $(SUITES),-R "^($$(echo $(SUITES) | tr ' ' '|'))([.]|$$)") $(ARGS); \
	done

# `lint` skips the sources that have passed as they are, and `lint-all` skips none.
lint lint-all:
	scripts/install_packages.sh build test lint
	scripts/install_cudnn_frontend.sh
	cmake --preset release $(CMAKE_ARGS)
	scripts/lint.sh $(BUILD) $(if $(filter lint-all,$@),--all)

# Every route into another project, the public headers, and the kernels on AArch64.
embedding:
	scripts/check_embedding.sh --full
	scripts/check_headers.sh
	scripts/check_aarch64.sh

# make fuzz SECONDS=10 TARGETS="npy einsum". Each target gets that much CPU time.
fuzz: SECONDS = 300
fuzz:
	scripts/install_packages.sh build fuzz
	cmake --preset fuzz $(CMAKE_ARGS)
	cmake --build --preset fuzz
	scripts/fuzz.sh build/fuzz $(SECONDS) $(TARGETS)

# make bench ARGS="--rows mlp cnn --batch 77" times those steps. With no ARGS it times all of them,
# then the sweep and the language model. It also builds $(BUILD)/benchmarks/micro/micro.
bench: benchmark-programs
	benchmarks/compare.py --step $(BUILD)/benchmarks/step $(ARGS)
	$(if $(ARGS),,benchmarks/sweep.py --program $(BUILD)/benchmarks/sweep)
	$(if $(ARGS),,benchmarks/llm.py --program $(BUILD)/benchmarks/llm_step)

# make sweep ARGS="--only depthwise"
sweep: benchmark-programs
	benchmarks/sweep.py --program $(BUILD)/benchmarks/sweep $(ARGS)

# make bench-llm ARGS="--tasks decode --rounds 9"
bench-llm: benchmark-programs
	benchmarks/llm.py --program $(BUILD)/benchmarks/llm_step $(ARGS)

benchmark-programs:
	scripts/install_packages.sh build bench fetch
	scripts/install_cudnn_frontend.sh
	cmake --preset release $(CMAKE_ARGS)
	cmake --build --preset release --target step micro sweep llm_step

# What a step would cost a GPU, counted without one. make gpu-budget ARGS="--only gpt2 --kernels"
gpu-budget:
	@scripts/install_packages.sh build test >&2
	@scripts/install_cudnn_frontend.sh >&2
	@cmake --preset release $(CMAKE_ARGS) >&2
	@cmake --build --preset release --target gpu_budget >&2
	@$(BUILD)/tests/cuda/budget/gpu_budget $(ARGS)

# For a machine with a GPU. It installs nothing: see docs/gpu-testing.md.
gpu-check:
	scripts/gpu_check.sh $(ARGS)

clean:
	rm -rf build
