# The targets of both find_package and FetchContent.
function(_pulsatrix_add_targets library_dir include_dir major)
  add_library(pulsatrix::pulsatrix SHARED IMPORTED ${ARGN})
  set_target_properties(pulsatrix::pulsatrix PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libpulsatrix.so.${major}"
    IMPORTED_SONAME "libpulsatrix.so.${major}"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  # Workers point into the code, so a plug-in that holds it must stay mapped too.
  add_library(pulsatrix::static STATIC IMPORTED ${ARGN})
  set_target_properties(pulsatrix::static PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libpulsatrix.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES "m;dl;pthread"
    INTERFACE_LINK_OPTIONS "LINKER:-z,nodelete")
endfunction()
