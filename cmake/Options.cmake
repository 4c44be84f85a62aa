# The build's options, and the compiler flags that every target shares.

# Defaults come from the environment, and are cached for when the build tool re-runs CMake.
set(UCC_HOME "$ENV{UCC_HOME}" CACHE PATH "Prefix of the UCC to use; empty to find or provision one")
set(UCX_HOME "$ENV{UCX_HOME}" CACHE PATH "Prefix of UCC_HOME's UCX, if it is not beside it")
set(UCC_SAFE_WITH_UCC "$ENV{UCC_SAFE_WITH_UCC}" CACHE STRING "OFF to build without the ucc engine")
set(UCC_SAFE_CHANNEL "$ENV{UCC_SAFE_CHANNEL}" CACHE STRING "Conda channel in place of conda-forge")
set(UCC_SAFE_SANITIZE "$ENV{UCC_SAFE_SANITIZE}" CACHE STRING "address,undefined or thread")
option(UCC_SAFE_WERROR "Treat compiler warnings as errors" $ENV{UCC_SAFE_WERROR})
option(UCC_SAFE_NATIVE_TESTS "Build tests/native" $ENV{UCC_SAFE_NATIVE_TESTS})
option(UCC_SAFE_CORE_ONLY "Build only the part that needs no torch" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug" FORCE)
endif()
# Only the kernels gain from -O3, and CMakeLists.txt sets it for them.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "ucc_safe needs GCC 11 or newer for C++20, but ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Name another compiler in CXX.")
endif()

add_compile_options(-Wall -Wextra)
if(UCC_SAFE_WERROR)
  add_compile_options(-Werror)
endif()

if(UCC_SAFE_SANITIZE)
  if(NOT UCC_SAFE_SANITIZE MATCHES "^(address,undefined|address|undefined|thread)$")
    message(FATAL_ERROR "UCC_SAFE_SANITIZE is '${UCC_SAFE_SANITIZE}'; it takes "
                        "'address,undefined', 'address', 'undefined' or 'thread'.")
  endif()
  add_compile_options(-fsanitize=${UCC_SAFE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=${UCC_SAFE_SANITIZE})
endif()
