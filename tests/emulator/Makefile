# Builds the stand-in libraries into OUT, which then goes on LD_LIBRARY_PATH. They are one library
# under every vendor's name. Kernels that an older build compiled are dropped.

OUT ?= ../../target/emulator
NAMES := cuda nvrtc cublasLt nccl amdhip64 hiprtc hipblas
# These names are tried first, so without them a real installation would take the emulator's place.
VERSIONED := cuda.so.1 nvrtc.so.12 cublasLt.so.12 cudnn_graph.so.9
SOURCES := $(filter-out other_rocm.cpp,$(wildcard *.cpp))
FLAGS := -std=c++17 -O1 -g1 -fPIC -Wall -Wextra -Werror $(if $(SANITIZE),-fsanitize=address --param=asan-stack=0)

$(OUT)/libother_rocm.so: other_rocm.cpp $(OUT)/libemulator.so
	$(CXX) $(FLAGS) -shared -Wl,--no-as-needed $^ -o $@

$(OUT)/libemulator.so: $(SOURCES:%.cpp=$(OUT)/%.o) shim.h ptx.h
	rm -rf $(OUT)/cache
	mkdir -p $(OUT)/rocblas/library
	cd $(OUT)/rocblas/library && touch TensileLibrary_lazy_gfx942.dat TensileLibrary_lazy_gfx1100.dat
	cp shim.h ptx.h threads.h $(OUT)
	$(foreach name,$(NAMES),ln -sf libemulator.so $(OUT)/lib$(name).so;)
	$(foreach name,$(VERSIONED),ln -sf libemulator.so $(OUT)/lib$(name);)
	$(CXX) $(FLAGS) -shared -Wl,-soname,libemulator.so -Wl,-z,nodelete $(filter %.o,$^) -o $@

$(OUT)/%.o: %.cpp machine.h threads.h Makefile
	mkdir -p $(OUT)
	$(CXX) $(FLAGS) -c $< -o $@
