add_library(hvd_kernels STATIC reduce.cc scalar.cc)

function(hvd_configure_kernels target)
  target_include_directories(${target} PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
  target_compile_features(${target} PUBLIC cxx_std_20)
  # A fused multiply-add would round differently from one instruction set to the next.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-fast-math)
  # Link-time inlining could move arithmetic out from under DefaultFloatMode.
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    INTERPROCEDURAL_OPTIMIZATION OFF)
endfunction()

# Compiles simd.cc into the namespace hvd::<name>, with the flags that follow the name.
function(hvd_add_instruction_set name)
  set(target hvd_kernels_${name})
  string(TOUPPER ${name} upper)
  add_library(${target} OBJECT simd.cc)
  hvd_configure_kernels(${target})
  target_compile_definitions(${target} PRIVATE HVD_ISA=${name} HVD_ISA_${upper})
  # No vector crosses the object's boundary, so the convention for passing one does not matter.
  target_compile_options(${target} PRIVATE -Wno-psabi ${ARGN})
  target_sources(hvd_kernels PRIVATE $<TARGET_OBJECTS:${target}>)
  target_compile_definitions(hvd_kernels PRIVATE HVD_HAS_${upper})
endfunction()

hvd_configure_kernels(hvd_kernels)
hvd_add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  hvd_add_instruction_set(avx2 -mavx2 -mf16c)
  hvd_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  hvd_add_instruction_set(neon)
endif()
