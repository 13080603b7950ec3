# Shared by .ci/arm and .ci/vnni. PYTHON names an interpreter that has gemlet and its test packages; BUILD, if set, a
# folder in which to keep the build.
python=${PYTHON:-python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
build=${BUILD:-$scratch/build}
unset GEMLET_KERNELS

# build_driver CMAKE_OPTION...
build_driver() {
    cmake -S . -B "$build" -DGEMLET_TEST_DRIVER=ON "$@" >/dev/null
    cmake --build "$build" --parallel "${JOBS:-$(nproc)}" >/dev/null
}

# expect_choice KERNELS [EMULATOR...]
expect_choice() {
    local chosen
    chosen=$(GEMLET_HOME=$scratch GEMLET_TEST_DRIVER="${*:2} '$build/driver'" "$python" -m tests.backends.native.remote)
    echo "${*:2} chooses $chosen, expected $1"
    [ "$chosen" = "$1" ]
}

# [TESTS="SUBJECT..."] test_kernels KERNELS [EMULATOR...]
test_kernels() {
    local subject files=()
    for subject in ${TESTS:-decoding products low_rank rows attention sketch}; do
        files+=("tests/backends/native/test_$subject.py")
    done
    GEMLET_TEST_DRIVER="${*:2} '$build/driver'" OMP_NUM_THREADS=1 "$python" -m pytest -q --tb=short -k "$1" \
        -p no:cacheprovider --basetemp "$scratch/$1" "${files[@]}"
}
