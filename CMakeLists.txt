# For FetchContent and add_subdirectory: builds the library with cargo, and defines the targets that
# find_package(pulsatrix) would. The examples are a project of their own, in examples-c.
cmake_minimum_required(VERSION 3.16)
file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(pulsatrix VERSION ${version} LANGUAGES NONE)

set(PULSATRIX_PREBUILT "$ENV{PULSATRIX_PREBUILT}" CACHE PATH
    "The target/release of a build that exists, to take instead of running cargo")

if(PULSATRIX_PREBUILT)
  get_filename_component(built "${PULSATRIX_PREBUILT}" ABSOLUTE)
else()
  find_program(PULSATRIX_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
  if(NOT PULSATRIX_CARGO)
    message(FATAL_ERROR "Building Pulsatrix needs Rust's cargo. An installed one needs none: "
                        "use find_package(pulsatrix).")
  endif()
  set(target_dir "$ENV{CARGO_TARGET_DIR}")
  if(NOT target_dir)
    set(target_dir cargo)
  endif()
  get_filename_component(target_dir "${target_dir}" ABSOLUTE BASE_DIR "${PROJECT_BINARY_DIR}")
  set(built "${target_dir}/release")
  # Always run, because only cargo knows what is stale. It cannot join make's job server from here.
  add_custom_target(pulsatrix_cargo
    COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS --unset=MFLAGS
            "${PULSATRIX_CARGO}" build --lib --release --locked --target-dir "${target_dir}"
    BYPRODUCTS "${built}/libpulsatrix.so" "${built}/libpulsatrix.a"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" USES_TERMINAL VERBATIM)
endif()

set(lib "${PROJECT_BINARY_DIR}/lib")
set(libraries "${lib}/libpulsatrix.so.${PROJECT_VERSION_MAJOR}" "${lib}/libpulsatrix.a")
add_custom_command(OUTPUT ${libraries}
  COMMAND "${PROJECT_SOURCE_DIR}/tools/packaging/libraries.sh" "${built}" "${lib}"
  DEPENDS "${built}/libpulsatrix.so" "${built}/libpulsatrix.a" VERBATIM)
add_custom_target(pulsatrix_libraries ALL DEPENDS ${libraries})
if(TARGET pulsatrix_cargo)
  add_dependencies(pulsatrix_libraries pulsatrix_cargo)
endif()

include(tools/packaging/pulsatrix-targets.cmake)
_pulsatrix_add_targets("${lib}" "${PROJECT_SOURCE_DIR}/include" ${PROJECT_VERSION_MAJOR} GLOBAL)
add_dependencies(pulsatrix::pulsatrix pulsatrix_libraries)
add_dependencies(pulsatrix::static pulsatrix_libraries)
