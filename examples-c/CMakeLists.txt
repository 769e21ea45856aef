cmake_minimum_required(VERSION 3.16)
project(pulsatrix_examples C)

get_filename_component(ROOT "${PROJECT_SOURCE_DIR}" DIRECTORY)
set(PULSATRIX_LIBRARY "${ROOT}/target/release/libpulsatrix.so"
    CACHE FILEPATH "What `cargo build --release` makes")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set_property(GLOBAL PROPERTY RULE_MESSAGES OFF)
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
# `make lint` makes them errors; a newer compiler's warning should not stop a user's build.
add_compile_options(-Wall -Wextra -Wpedantic)

add_library(pulsatrix SHARED IMPORTED)
set_target_properties(pulsatrix PROPERTIES
  IMPORTED_LOCATION "${PULSATRIX_LIBRARY}"
  INTERFACE_INCLUDE_DIRECTORIES "${ROOT}/include")

add_library(support STATIC
  support/check.c support/classifier.c support/clock.c support/curve.c support/dataset.c
  support/encoded.c support/flags.c support/lm_settings.c support/progress.c support/report.c
  support/settings.c support/text.c)
target_sources(support PRIVATE support/methods.c)
target_link_libraries(support PUBLIC pulsatrix m)

function(add_example source)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE support)
endfunction()

add_example(train_mlp.c)
add_example(kernels.c)
add_example(minimize.c)
add_example(custom_layer.c)
add_example(devices.c)
add_example(lm.c)
add_example(chat.c)
add_example(train_cnn.c)
add_example(classify.c)
add_example(embed.c)
add_example(finetune.c)
add_example(sequence.c)
add_example(explain.c)
add_example(explain_text.c)
add_example(unet.c)
add_example(onnx.c)
add_example(cartpole.c)
target_sources(cartpole PRIVATE agents/agent.c agents/cart.c agents/dqn.c agents/policy.c)
add_example(rules.c)
add_example(route.c)

# Nothing else needs a C++ compiler.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_example(cpp_kernels.cpp)
  add_example(cpp_train.cpp)
  add_executable(cpp_layer "${ROOT}/tests/cpp/layer.cpp")
  target_link_libraries(cpp_layer PRIVATE support)
else()
  message(WARNING "The C++ examples are left out, for want of a C++ compiler")
endif()

enable_testing()
include(tests.cmake)
include(mpi.cmake)
