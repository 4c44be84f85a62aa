cmake_minimum_required(VERSION 3.24...4.1)
project(ucc_safe LANGUAGES CXX)

include(cmake/Options.cmake)
include(cmake/Dependencies.cmake)

# Sets `variable` to the sources in the given folders of csrc/.
function(ucc_safe_sources variable)
  list(TRANSFORM ARGN REPLACE "^.+$" "csrc/\\0/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# The core knows neither torch nor Python, so it compiles quickly and can be tested natively.
ucc_safe_sources(core_sources common membership diagnostics bootstrap engines engines/local engines/shm
                 collectives p2p runtime)
ucc_safe_sources(ucc_sources engines/ucc)
if(UCC_SAFE_UCC_INCLUDE)
  list(FILTER ucc_sources EXCLUDE REGEX "/absent\\.cpp$")
else()
  list(FILTER ucc_sources INCLUDE REGEX "/absent\\.cpp$")
endif()
ucc_safe_sources(kernel_sources kernels)
add_library(ucc_safe_core STATIC ${core_sources} ${ucc_sources} ${kernel_sources})
target_include_directories(ucc_safe_core PUBLIC csrc)
target_link_libraries(ucc_safe_core PUBLIC ucc_safe::ucc_headers Threads::Threads rt
                                           ${CMAKE_DL_LIBS})
# Headers take longer to compile than most files, so the files of a folder share them.
set_target_properties(ucc_safe_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS core_sources ucc_sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
# GCC then takes those files for headers, where private types would be a mistake.
target_compile_options(ucc_safe_core PUBLIC $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
# Fused multiply-adds would make the result depend on each rank's processor.
set_property(SOURCE ${kernel_sources} PROPERTY COMPILE_OPTIONS -ffp-contract=off)
if(NOT UCC_SAFE_SANITIZE)
  set_property(SOURCE ${kernel_sources} APPEND PROPERTY COMPILE_OPTIONS -O3)
endif()

if(NOT UCC_SAFE_CORE_ONLY)
  ucc_safe_sources(backend_sources engines/gloo tensors device c10d python)
  Python_add_library(_C MODULE WITH_SOABI ${backend_sources})
  target_link_libraries(_C PRIVATE ucc_safe::torch ucc_safe_core)
  # Likewise for torch's headers, in batches that keep the compiler under 2 GiB.
  set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12
                                      INSTALL_RPATH "$ORIGIN/../torch/lib")

  # CMake would skip a file that it installed within a second of its last change.
  install(CODE [[set(ENV{CMAKE_INSTALL_ALWAYS} 1)]])
  install(TARGETS _C LIBRARY DESTINATION ucc_safe)
  install(FILES "${PROJECT_BINARY_DIR}/dependencies/_build_info.json" DESTINATION ucc_safe)
  # Plugins left by an earlier build would be loaded along with the new ones.
  install(CODE [[file(REMOVE_RECURSE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/ucc_safe/_ucc")]])
  if(UCC_SAFE_BUNDLE)
    install(DIRECTORY "${UCC_SAFE_BUNDLE}/" DESTINATION ucc_safe/_ucc USE_SOURCE_PERMISSIONS
            MESSAGE_NEVER)
  endif()
endif()

if(UCC_SAFE_NATIVE_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()
