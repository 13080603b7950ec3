// The Python face of the executor: `gemlet.backends.native._core`.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>

#include "executor.h"
#include "shortlist.h"
#include "targets.h"

namespace nb = nanobind;
using namespace gemlet;
using namespace nb::literals;

namespace {

template <class T> using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
template <class T> using Optional = std::optional<Array<const T>>;
using Tables = std::vector<std::array<std::pair<int, std::vector<Buffer*>>, KINDS>>;

template <class T> Span<T> span(const Optional<T>& array) {
    return array ? Span<T>{array->data(), array->size()} : Span<T>{};
}

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw std::invalid_argument("this CPU cannot run the kernels " + name);
}

// A large model's step takes many seconds, and Ctrl-C should not have to wait for it.
std::function<void()> signal_check() {
    using Clock = std::chrono::steady_clock;
    return [last = Clock::now()]() mutable {
        if (Clock::now() - last < std::chrono::milliseconds(100)) return;
        nb::gil_scoped_acquire held;
        if (PyErr_CheckSignals()) throw nb::python_error();
        last = Clock::now();
    };
}

void run(Executor& executor, const Program& program, Array<float> result, std::vector<int> counts,
         const std::vector<Array<const float>>& inputs, Optional<int32_t> tokens, Optional<int32_t> positions,
         Optional<int32_t> owners, Optional<int32_t> key_ranges, Tables tables, Optional<int32_t> supplied_rows,
         Optional<float> supplied, const std::vector<std::optional<const Adapter*>>& adapters) {
    Step step{std::move(counts), span(tokens), span(positions), span(owners), span(key_ranges), {},
              span(supplied_rows), span(supplied), {}, {}};
    for (auto& [global, local] : tables) {
        step.tables.push_back({{{global.first, std::move(global.second)}, {local.first, std::move(local.second)}}});
    }
    for (const auto& input : inputs) step.inputs.push_back({input.data(), input.size()});
    for (const auto& adapter : adapters) step.adapters.push_back(adapter.value_or(nullptr));
    step.check(program);
    require(result.size() == size_t(step.counts.back()) * program.result_width, "result does not fit");
    nb::gil_scoped_release released;
    executor.run(program, step, result.data(), signal_check());
}

// For each search: the sizes of its two lists, the rows to add, and the allowed rows.
using Wanted = std::tuple<int, int, Array<const int32_t>, Optional<bool>>;

template <class T> nb::object to_numpy(std::vector<T>& values) {
    values.reserve(1);  // an empty array needs an address too
    return nb::ndarray<nb::numpy, T>(values.data(), {values.size()}).cast(nb::rv_policy::copy);
}

nb::list search(Shortlist& shortlist, Executor& executor, Array<const float> hidden,
                const std::vector<Wanted>& wanted) {
    require(hidden.size() == wanted.size() * shortlist.width(), "hidden states do not fit");
    std::vector<Search> searches;
    for (const auto& [scanned, refined, also, allowed] : wanted) {
        require(!allowed || allowed->size() == size_t(shortlist.rows()), "mask does not fit");
        searches.push_back({scanned, refined, {also.data(), also.data() + also.size()}, span(allowed).data, {}, {}});
    }
    {
        nb::gil_scoped_release released;
        executor.lend([&](auto& kernels, Pool& pool) { shortlist.search(kernels, pool, hidden.data(), searches); });
    }
    nb::list results;
    for (Search& found : searches) results.append(nb::make_tuple(to_numpy(found.ids), to_numpy(found.logits)));
    return results;
}

void bind_shortlist(nb::module_& module) {
    nb::class_<Shortlist>(module, "Shortlist")
        .def(nb::init<std::shared_ptr<Matrix>, float, float, float>())
        .def("read",
             [](Shortlist& shortlist, Executor& executor, int descriptor, uint64_t offset) {
                 nb::gil_scoped_release released;
                 return executor.lend([&](auto&, Pool& pool) { return shortlist.read(pool, descriptor, offset); });
             })
        .def("search", &search);
}

void bind_ops(nb::module_& module) {
#define VALUE(Enum, name) .value(#name, Enum::name)
    nb::enum_<KvType>(module, "KvType") VALUE(KvType, F16) VALUE(KvType, Q8) VALUE(KvType, F32)
        VALUE(KvType, I16);
    nb::enum_<Code>(module, "Code")
        VALUE(Code, Function) VALUE(Code, Input) VALUE(Code, Embed) VALUE(Code, Lookup) VALUE(Code, Turns)
        VALUE(Code, Columns) VALUE(Code, Route) VALUE(Code, KvWrite) VALUE(Code, Linear) VALUE(Code, Gated)
        VALUE(Code, Attend) VALUE(Code, Experts);
    nb::enum_<RowFunction>(module, "Function")
        VALUE(RowFunction, Add) VALUE(RowFunction, Multiply) VALUE(RowFunction, MultiplyByFirst)
        VALUE(RowFunction, Scale) VALUE(RowFunction, Clamp) VALUE(RowFunction, Tanh) VALUE(RowFunction, Gelu)
        VALUE(RowFunction, Silu) VALUE(RowFunction, Centre) VALUE(RowFunction, Sparsify) VALUE(RowFunction, RmsNorm)
        VALUE(RowFunction, MatchMagnitude) VALUE(RowFunction, Rope) VALUE(RowFunction, Quantise)
        VALUE(RowFunction, RoundToInt16);

    nb::class_<KvPlace>(module, "KvPlace")
        .def(nb::init<int, size_t, int, int, KvType>(), "kind"_a, "offset"_a, "heads"_a, "dim"_a, "type"_a);

#define FIELD(name) .def_rw(#name, &Op::name)
    nb::class_<Op>(module, "Op").def(nb::init<>())
        FIELD(code) FIELD(function) FIELD(level) FIELD(out) FIELD(x) FIELD(y) FIELD(width) FIELD(y_width) FIELD(group)
        FIELD(start) FIELD(a) FIELD(b) FIELD(quantise) FIELD(matrices) FIELD(kv)
        .def("set_constants", [](Op& op, Array<const float> values) {
            op.constants.assign(values.data(), values.data() + values.size());
        });

    nb::class_<Program>(module, "Program")
        .def(nb::init<std::vector<size_t>, std::vector<Stage>, int, int, int>(), "slot_bytes"_a, "stages"_a, "levels"_a,
             "result"_a, "result_width"_a)
        .def_ro("result_width", &Program::result_width);
}

}  // namespace

NB_MODULE(_core, module) {
    nb::set_leak_warnings(false);
    nb::exception<ReadError>(module, "ReadError", PyExc_OSError);
    bind_ops(module);
    bind_shortlist(module);

    module.def("float_row_bytes", [](size_t width) { return float_row_bytes(width); });
    module.def("quantised_row_bytes", [](size_t width) { return quantised_row_bytes(width); });
    module.def("kv_head_bytes", [](KvType type, size_t dim) { return kv_head_bytes(type, dim); });
    module.def("supported_kernels", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
        return names;
    });

    nb::class_<Buffer>(module, "Buffer", nb::is_weak_referenceable())
        .def(nb::init<size_t>())
        .def("bytes", [](Buffer& buffer) { return nb::ndarray<nb::numpy, uint8_t>(buffer.data(), {buffer.size()}); },
             nb::rv_policy::reference_internal);

    nb::class_<Matrix>(module, "Matrix")
        .def("__init__",
             [](Matrix* self, int descriptor, uint64_t offset, std::string type, int rows, int columns, int slices,
                uint64_t slice_stride, std::vector<int> row_order) {
                 new (self) Matrix({descriptor, offset, std::move(type), rows, columns, slices, slice_stride,
                                    std::move(row_order)});
             })
        .def_prop_ro("rows", &Matrix::rows)
        .def_prop_ro("columns", &Matrix::columns)
        .def_prop_ro("quantised", &Matrix::quantised)
        .def("round_to_q8", &Matrix::round_to_q8)
        .def_prop_ro("int16", &Matrix::int16)
        .def_prop_ro("loaded_bytes", &Matrix::loaded_bytes);

    nb::class_<Adapter>(module, "Adapter")
        .def(nb::init<>())
        .def("add", [](Adapter& adapter, std::shared_ptr<Matrix> matrix, bool half, int rank, float scale,
                       Array<const uint8_t> factors) {
            adapter.add(std::move(matrix), half, rank, scale, factors.data(), factors.size());
        });

    nb::class_<Executor>(module, "Executor")
        .def("__init__",
             [](Executor* self, const std::string& kernels, int threads) {
                 require(threads > 0 && threads <= 1024, "thread count out of range");
                 new (self) Executor(kernels_named(kernels), threads);
             })
        .def("prefer_int16",
             [](Executor& executor, Matrix& matrix) {
                 nb::gil_scoped_release released;
                 executor.lend([&](auto& kernels, Pool&) { matrix.prefer_int16(kernels); });
             })
        .def("load", &Executor::load, nb::call_guard<nb::gil_scoped_release>())
        .def("decode",
             [](Executor& executor, Matrix& matrix, Array<float> out) {
                 require(out.size() == size_t(matrix.rows()) * matrix.columns(), "result does not fit");
                 nb::gil_scoped_release released;
                 executor.decode(matrix, out.data());
             },
             "matrix"_a, "out"_a.noconvert())
        .def("run", &run, "program"_a, "result"_a.noconvert(), "counts"_a, "inputs"_a, "tokens"_a = nb::none(),
             "positions"_a = nb::none(), "owners"_a = nb::none(), "key_ranges"_a = nb::none(), "tables"_a = Tables{},
             "supplied_rows"_a = nb::none(), "supplied"_a = nb::none(), "adapters"_a = nb::tuple());
}
