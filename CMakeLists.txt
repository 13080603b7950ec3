cmake_minimum_required(VERSION 3.18)
project(gemlet LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

set(GEMLET_SKIP_KERNELS "" CACHE STRING "Kernel sets to leave out, for a shorter build")
option(GEMLET_TEST_DRIVER "Build the executor as a program for emulators, instead of the Python module" OFF)
set(GEMLET_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

find_package(Threads REQUIRED)

if(GEMLET_TEST_DRIVER)
    set(PRODUCT driver)
    add_executable(driver tests/backends/native/driver.cpp)
    target_include_directories(driver PRIVATE csrc)
else()
    set(PRODUCT _core)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    find_package(nanobind CONFIG REQUIRED)
    nanobind_add_module(_core NB_STATIC csrc/module.cpp)
    install(TARGETS _core LIBRARY DESTINATION gemlet/backends/native)
endif()

# A multiply and an add fuse only where the source says so; otherwise two tiles of one product could differ in a bit.
set(EXACT -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(GEMLET_SANITIZE)
    set(SANITIZE -fsanitize=${GEMLET_SANITIZE} -fno-sanitize-recover=all)
    list(APPEND EXACT ${SANITIZE} -O1 -g1)
    target_compile_options(${PRODUCT} PRIVATE ${SANITIZE} -g1)
    target_link_options(${PRODUCT} PRIVATE ${SANITIZE})
    if(GEMLET_SANITIZE MATCHES address)
        add_compile_definitions(GEMLET_ADDRESS_SANITIZER)
    endif()
endif()

add_library(executor OBJECT
    csrc/adapter.cpp csrc/attend.cpp csrc/executor.cpp csrc/matrix.cpp csrc/pool.cpp csrc/products.cpp
    csrc/program.cpp csrc/shortlist.cpp csrc/step.cpp csrc/targets.cpp)
target_compile_options(executor PRIVATE ${EXACT})
target_link_libraries(${PRODUCT} PRIVATE executor Threads::Threads)

# One kernel source, built for each instruction set that targets.cpp can choose. Further arguments are compiler flags.
set(KERNEL_SOURCE csrc/kernels/target.cpp)
function(add_kernels name)
    if(name IN_LIST GEMLET_SKIP_KERNELS AND NOT name STREQUAL "portable")
        return()
    endif()
    add_library(${name} OBJECT ${KERNEL_SOURCE})
    target_compile_definitions(${name} PRIVATE TARGET=${name})
    target_compile_options(${name} PRIVATE ${EXACT} ${ARGN})
    target_link_libraries(${PRODUCT} PRIVATE ${name})
    string(TOUPPER ${name} upper)
    set_property(SOURCE csrc/targets.cpp APPEND PROPERTY COMPILE_DEFINITIONS HAS_${upper})
endfunction()

# The same, for an instruction that older compilers and assemblers lack.
include(CheckCXXSourceCompiles)
function(add_kernels_if_known name header vector intrinsic)
    list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
    check_cxx_source_compiles("#include <${header}>
        ${vector} v;
        int main() { v = ${intrinsic}; }" KNOWS_${name})
    if(KNOWS_${name})
        add_kernels(${name} ${ARGN})
    endif()
endfunction()

# Asked of the compiler, since the machine may differ: a cross-build, or a 32-bit system on a 64-bit CPU.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FOR_X86)
check_cxx_symbol_exists(__aarch64__ "" FOR_ARM)

add_kernels(portable)
if(FOR_X86)
    set(AVX2 -DTARGET_AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
    set(AVX512 -DTARGET_AVX512 -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        # GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
        list(APPEND AVX512 -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
    add_kernels(avx2 ${AVX2})
    add_kernels(avx512 ${AVX512})
    add_kernels_if_known(avx_vnni immintrin.h __m256i "_mm256_dpbusd_avx_epi32(v, v, v)"
                         ${AVX2} -DTARGET_VNNI -mavxvnni)
    add_kernels_if_known(avx512_vnni immintrin.h __m512i "_mm512_dpbusd_epi32(v, v, v)"
                         ${AVX512} -DTARGET_VNNI -mavx512vnni)
elseif(FOR_ARM)
    set(NEON -DTARGET_NEON_DOT)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        # GCC's first scheduling pass moves all of a tile's loads to its start, and then runs out of registers.
        list(APPEND NEON -fno-schedule-insns)
    endif()
    add_kernels_if_known(neon_dot arm_neon.h int32x4_t "vdotq_s32(v, (int8x16_t)v, (int8x16_t)v)"
                         ${NEON} -march=armv8.2-a+dotprod)
    if(TARGET neon_dot)
        # This set has only a matrix product of its own, and takes the rest from neon_dot.
        set(KERNEL_SOURCE csrc/kernels/i8mm.cpp)
        add_kernels_if_known(neon_i8mm arm_neon.h int32x4_t "vmmlaq_s32(v, (int8x16_t)v, (int8x16_t)v)"
                             ${NEON} -march=armv8.2-a+dotprod+i8mm)
    endif()
endif()
