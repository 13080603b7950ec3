cmake_minimum_required(VERSION 3.18)
project(gemlet LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_STATIC csrc/module.cpp)

# A multiply and an add fuse only where the source says so; otherwise two tiles of one product could differ in a bit.
set(EXACT -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

add_library(executor OBJECT
    csrc/attend.cpp csrc/executor.cpp csrc/matrix.cpp csrc/pool.cpp csrc/products.cpp csrc/program.cpp csrc/step.cpp
    csrc/targets.cpp)
target_compile_options(executor PRIVATE ${EXACT})
target_link_libraries(_core PRIVATE executor Threads::Threads)

# One kernel source, built for each instruction set that targets.cpp can choose.
function(add_kernels name)
    string(TOUPPER ${name} upper)
    add_library(${name} OBJECT csrc/kernels/target.cpp)
    target_compile_definitions(${name} PRIVATE TARGET=${name} TARGET_${upper})
    target_compile_options(${name} PRIVATE ${EXACT} ${ARGN})
    target_link_libraries(_core PRIVATE ${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
    # GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
    add_kernels(avx512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c -Wno-uninitialized
                $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    add_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()

install(TARGETS _core LIBRARY DESTINATION gemlet/backends/native)
