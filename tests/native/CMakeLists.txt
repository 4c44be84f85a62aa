foreach(name kernels_test membership_test group_test)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE ucc_safe_core)
endforeach()
# Only compiled, so that it keeps up with the core. tests/fuzz/build_native links it.
add_library(native_fuzzer OBJECT ../fuzz/native_fuzzer.cpp)
target_link_libraries(native_fuzzer PRIVATE ucc_safe_core)
# The reference must round as the kernels do.
target_compile_options(kernels_test PRIVATE -ffp-contract=off)

add_test(NAME kernels COMMAND kernels_test)

# A sanitizer cannot keep up with hundreds of threads, and ThreadSanitizer cannot see the atomics
# inside UCX.
set(members 256)
set(libraries ${UCC_SAFE_UCX_LIB_DIR}/libucs.so.0 ${UCC_SAFE_UCX_LIB_DIR}/libuct.so.0
              ${UCC_SAFE_UCX_LIB_DIR}/libucp.so.0 ${UCC_SAFE_UCC_LIB_DIR}/libucc.so.1)
if(UCC_SAFE_SANITIZE)
  set(members 32)
endif()
if(UCC_SAFE_SANITIZE MATCHES thread)
  set(libraries "")
endif()
add_test(NAME membership COMMAND membership_test ${members})
add_test(NAME group COMMAND group_test ${libraries})
# A failed UCC context is leaked on purpose.
set_tests_properties(group PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
set_tests_properties(kernels membership group PROPERTIES TIMEOUT 600)
