// The executor as a program, for CPUs that only an emulator provides. remote.py writes its requests.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>

#include "executor.h"
#include "shortlist.h"
#include "targets.h"

using namespace gemlet;

namespace {

template <class T = int64_t> std::vector<T> receive() {
    uint64_t bytes;
    if (!std::fread(&bytes, sizeof bytes, 1, stdin)) std::exit(0);
    std::vector<T> values(bytes / sizeof(T));
    require(!bytes || std::fread(values.data(), bytes, 1, stdin), "the request ends early");
    return values;
}

std::string receive_text() {
    const auto text = receive<char>();
    return {text.begin(), text.end()};
}

void send(const void* data, uint64_t bytes) {
    std::fwrite(&bytes, sizeof bytes, 1, stdout);
    if (bytes) std::fwrite(data, bytes, 1, stdout);
    std::fflush(stdout);
}

int receive_file() { return open(receive_text().c_str(), O_RDONLY); }

// Within a request one matrix is one object, since that is how an adapter names it.
std::shared_ptr<Matrix> receive_matrix() {
    static std::map<std::pair<std::string, std::vector<int64_t>>, std::weak_ptr<Matrix>> received;
    const std::string path = receive_text(), type = receive_text();
    const auto n = receive();
    auto& known = received[{path + type, n}];
    if (!known.expired()) return known.lock();
    const int descriptor = open(path.c_str(), O_RDONLY);
    const Source source{descriptor, uint64_t(n[0]), type, int(n[1]), int(n[2]), int(n[3]), uint64_t(n[4]),
                        {n.begin() + 5, n.end()}};
    const std::shared_ptr<Matrix> made(new Matrix(source), [=](Matrix* matrix) { delete matrix, close(descriptor); });
    known = made;
    return made;
}

void receive_change(Adapter& adapter) {
    const auto matrix = receive_matrix();
    const auto n = receive();
    const float scale = receive<float>()[0];
    const auto factors = receive<uint8_t>();
    adapter.add(matrix, n[0], int(n[1]), scale, factors.data(), factors.size());
}

Op receive_op() {
    const auto numbers = receive();
    auto next = numbers.begin();
    Op op;
    const auto take = [&](auto&... fields) { ((fields = std::decay_t<decltype(fields)>(*next++)), ...); };
    take(op.code, op.function, op.level, op.out, op.x, op.y, op.width, op.y_width, op.group, op.start, op.quantise);
    take(op.kv.kind, op.kv.offset, op.kv.heads, op.kv.dim, op.kv.type);
    const auto factors = receive<float>();
    op.a = factors[0], op.b = factors[1];
    op.constants = receive<float>();
    std::generate_n(std::back_inserter(op.matrices), *next, receive_matrix);
    return op;
}

Program receive_program() {
    const auto slot_bytes = receive<size_t>(), stage_sizes = receive<size_t>();
    const auto n = receive();
    std::vector<Stage> stages;
    for (size_t size : stage_sizes) std::generate_n(std::back_inserter(stages.emplace_back()), size, receive_op);
    return Program(slot_bytes, stages, int(n[0]), int(n[1]), int(n[2]));
}

void run(Executor& executor) {
    const Program program = receive_program();
    Step step;
    for (int64_t count : receive()) step.counts.push_back(int(count));

    std::deque<std::vector<char>> arrays;
    const auto fill = [&](auto& span) {
        const auto& bytes = arrays.emplace_back(receive<char>());
        span = {reinterpret_cast<decltype(span.data)>(bytes.data()), bytes.size() / sizeof *span.data};
    };
    for (auto* span : {&step.tokens, &step.positions, &step.owners, &step.key_ranges, &step.supplied_rows}) fill(*span);
    fill(step.supplied);
    step.inputs.resize(program.input_widths.size());
    for (auto& input : step.inputs) fill(input);

    const auto runs = receive();  // [table][kind][first page, pages]
    std::deque<Buffer> pages;
    step.tables.resize(runs.size() / 2 / KINDS);
    for (size_t i = 0; i < runs.size() / 2; ++i) {
        PageRun& run = step.tables[i / KINDS][i % KINDS];
        run.first = int(runs[2 * i]);
        for (int page = 0; page < runs[2 * i + 1]; ++page) {
            const auto bytes = receive<uint8_t>();
            run.pages.push_back(&pages.emplace_back(bytes.size()));
            std::copy(bytes.begin(), bytes.end(), pages.back().data());
        }
    }

    std::deque<Adapter> adapters;
    for (int64_t changes : receive()) {
        step.adapters.push_back(changes < 0 ? nullptr : &adapters.emplace_back());
        while (changes-- > 0) receive_change(adapters.back());
    }

    step.check(program);
    std::vector<float> result(size_t(step.counts.back()) * program.result_width);
    executor.run(program, step, result.data());
    send(result.data(), result.size() * sizeof(float));
    for (const Buffer& page : pages) send(page.data(), page.size());
}

void decode(Executor& executor) {
    const auto matrix = receive_matrix();
    std::vector<float> values(size_t(matrix->rows()) * matrix->columns());
    executor.decode(*matrix, values.data());
    send(values.data(), values.size() * sizeof(float));
}

void search(Executor& executor) {
    const auto head = receive_matrix();
    const auto factors = receive<float>();
    Shortlist shortlist(head, factors[0], factors[1], factors[2]);
    const int sketch = receive_file();
    const auto n = receive();
    const auto hidden = receive<float>();
    std::vector<Search> searches{{int(n[1]), int(n[2]), receive<int32_t>(), nullptr, {}, {}}};
    const auto allowed = receive<uint8_t>();
    if (!allowed.empty()) searches[0].allowed = reinterpret_cast<const bool*>(allowed.data());
    executor.lend([&](auto& kernels, Pool& pool) {
        shortlist.read(pool, sketch, n[0]);
        shortlist.search(kernels, pool, hidden.data(), searches);
    });
    close(sketch);
    send(searches[0].ids.data(), searches[0].ids.size() * sizeof(int32_t));
    send(searches[0].logits.data(), searches[0].logits.size() * sizeof(float));
}

}  // namespace

int main() {
    const auto supported = supported_kernels();
    for (;;) {
        const std::string request = receive_text();
        if (request == "kernels") {
            std::string names;
            for (const Kernels* kernels : supported) names += kernels->name + std::string(" ");
            send(names.data(), names.size());
            continue;
        }
        const std::string name = receive_text();
        const auto found = std::find_if(supported.begin(), supported.end(), [&](auto* k) { return name == k->name; });
        require(found != supported.end(), "no such kernels");
        Executor executor(**found, int(receive()[0]));
        (request == "run" ? run : request == "search" ? search : decode)(executor);
    }
}
