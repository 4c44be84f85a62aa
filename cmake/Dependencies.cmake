# Defines the targets ucc_safe::ucc_headers and ucc_safe::torch. The searching is done by
# configure.py, in Python, because the build backend needs the same answers before CMake runs.

find_package(Threads REQUIRED)
if(UCC_SAFE_CORE_ONLY)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  set(core_only --core-only)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/configure.py"
          "--output=${PROJECT_BINARY_DIR}/dependencies" "--ucc-home=${UCC_HOME}"
          "--ucx-home=${UCX_HOME}" "--channel=${UCC_SAFE_CHANNEL}" "--strip=${CMAKE_STRIP}"
          "--compiler=${CMAKE_CXX_COMPILER}" "--torch=${UCC_SAFE_TORCH}"
          "--with-ucc=${UCC_SAFE_WITH_UCC}" ${core_only}
  RESULT_VARIABLE status
  ERROR_VARIABLE problem)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${problem}")
endif()
include("${PROJECT_BINARY_DIR}/dependencies/found.cmake")

# Headers only: the libraries are loaded at run time, so the import works without them.
# The include directories of imported targets are system directories, and raise no warnings.
add_library(ucc_safe::ucc_headers INTERFACE IMPORTED)
target_include_directories(ucc_safe::ucc_headers INTERFACE ${UCC_SAFE_UCC_INCLUDE})

if(NOT UCC_SAFE_CORE_ONLY)
  # Not find_package(Torch), which demands a CUDA toolkit beside a CUDA build of torch.
  add_library(ucc_safe::torch INTERFACE IMPORTED)
  target_include_directories(ucc_safe::torch INTERFACE "${UCC_SAFE_TORCH}/include"
                             "${UCC_SAFE_TORCH}/include/torch/csrc/api/include")
  target_compile_definitions(ucc_safe::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO USE_RPC
                                                       USE_TENSORPIPE)
  foreach(library IN ITEMS c10 torch_cpu torch_python)
    target_link_libraries(ucc_safe::torch INTERFACE "${UCC_SAFE_TORCH}/lib/lib${library}.so")
  endforeach()
  # torch's ABI. It applies to the core too, since strings pass between it and the module.
  add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=1)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${UCC_SAFE_TORCH}/version.py")
endif()
