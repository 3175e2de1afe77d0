// The Python module. Tensors arrive as addresses, which kernels.py has checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <string>

#include "dispatcher.h"

namespace nb = nanobind;

namespace {

using Isas = std::vector<std::pair<std::string, const Isa*>>;

Isas runnable() {
    Isas found;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    bool has_avx2 = HAS("avx2") && HAS("fma") && HAS("f16c");
    if (has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni"))
        found.emplace_back("avx512", &avx512);
    if (has_avx2) found.emplace_back("avx2", &avx2);
#endif
    found.emplace_back("portable", &portable);
    return found;
}

// An operation with its arguments. Running a list of them needs no Python.
struct Operation {
    std::function<void(Engine&)> run;
};

struct Program {
    std::vector<Operation> operations;
};

// An operation for a C library to run, on a thread that knows nothing of Python.
struct Callback {
    Engine& engine;
    Operation operation;

    Callback(Engine& engine, Operation operation) : engine(engine), operation(operation) {}

    static void call(Callback* self) noexcept {
        std::lock_guard lock(self->engine.busy);
        self->operation.run(self->engine);
    }
};

// How Python passes a T.
template <class T> struct Passed {
    using Type = std::remove_cvref_t<T>;
    static const Type& get(const Type& value) { return value; }
};

template <class T> struct Passed<T*> {
    using Type = uintptr_t;
    static T* get(Type address) { return reinterpret_cast<T*>(address); }
};

template <class T> requires std::is_enum_v<T> struct Passed<T> {
    using Type = int;
    static T get(int number) { return T(number); }
};

template <class... Args> auto operation(void (Engine::*method)(Args...)) {
    return [method](typename Passed<Args>::Type... args) {
        return Operation{[=](Engine& engine) { (engine.*method)(Passed<Args>::get(args)...); }};
    };
}

template <class T, class... Fields> void structure(nb::module_& module, const char* name) {
    nb::class_<T>(module, name).def("__init__", [](T* self, typename Passed<Fields>::Type... fields) {
        new (self) T{Passed<Fields>::get(fields)...};
    });
}

void bind_placement(nb::module_& m) {
    using Ints = Passed<int32_t*>;
    m.attr("MAILBOX_CODES") = nb::make_tuple(ROUTE, STREAM, STREAM_ROUTED, UPLOAD, ELSEWHERE, LATER);
    structure<Choices, int32_t*, int, int>(m, "Choices");
    nb::class_<Placement>(m, "Placement")
        .def(nb::init<std::vector<std::pair<int, int>>, std::vector<int>, double, std::optional<std::vector<int>>>(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
        .def("fill", &Placement::fill, nb::arg().none())
        .def("route",
             [](Placement& self, int layer, Choices ids, Choices guesses, Ints::Type slots, Ints::Type early) {
                 self.route(layer, ids, guesses, Ints::get(slots), Ints::get(early));
             })
        .def("stream", [](Placement& self, int layer, int first, int last, Ints::Type routed, Ints::Type slots) {
            self.stream(layer, first, last, Ints::get(routed), Ints::get(slots));
        })
        .def("rebalance", &Placement::rebalance)
        .def("experts", &Placement::experts)
        .def("counts", &Placement::counts)
        .def("statistics",
             [](Placement& self) {
                 auto [routes, hits, computed, uploads, early_uploads, early_used, streamed] = self.statistics();
                 return nb::make_tuple(routes, hits, computed, uploads, early_uploads, early_used, streamed);
             })
        .def_prop_rw(
            "upload_share", [](Placement& self) { return self.upload_share.load(); },
            [](Placement& self, double share) { self.upload_share = share; })
        .def_prop_rw(
            "balancing", [](Placement& self) { return self.balancing.load(); },
            [](Placement& self, bool on) { self.balancing = on; })
        .def_prop_rw(
            "prefetch", [](Placement& self) { return self.prefetch.load(); },
            [](Placement& self, int count) { self.prefetch = count; });
}

void bind_dispatcher(nb::module_& m) {
    using Ints = int32_t*;
    structure<Mailbox, Ints, Ints, Ints, float*, Ints, float*, Ints, Ints, Ints, Ints, Ints, float*>(m, "Mailbox");
    structure<RoutedLayer, Experts, int, int, int>(m, "RoutedLayer");
    nb::class_<Dispatcher>(m, "Dispatcher")
        .def(
            "__init__",  // the last argument owns the memory, which must outlive the thread
            [](Dispatcher* self, Engine& engine, Placement& placement, std::vector<RoutedLayer> layers, Mailbox mailbox,
               nb::handle) { new (self) Dispatcher(engine, placement, std::move(layers), mailbox); },
            nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 6>())
        .def("wake", &Dispatcher::wake)
        .def("rest", &Dispatcher::rest)
        .def("close", &Dispatcher::close, nb::call_guard<nb::gil_scoped_release>())
        .def("error", &Dispatcher::error)
        .def("seconds", &Dispatcher::seconds);
}

}  // namespace

NB_MODULE(_native, m) {
    nb::set_leak_warnings(false);  // recordings live as long as the process
    using Ints = int32_t*;
    m.attr("PAGE_TOKENS") = PAGE_TOKENS;
    m.attr("CONVOLUTION_TAPS") = CONVOLUTION_TAPS;
    m.attr("DRAFTING") = nb::make_tuple(WINDOW, LEAST_MATCH, MAX_MATCH, NOT_A_NUMBER);
    m.attr("MAX_HEAD_SIZE") = MAX_HEAD_SIZE;
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (auto& [name, isa] : runnable()) names.push_back(name);
        return names;
    });

    m.def("set_codebook", [](unsigned type, std::vector<int8_t> levels, std::vector<uint32_t> entries) {
        if (type >= std::size(codebooks) || levels.size() != 16 || entries.size() > std::size(codebooks->entries))
            throw std::invalid_argument("the codebook does not fit");
        std::ranges::copy(levels, codebooks[type].levels), std::ranges::copy(entries, codebooks[type].entries);
    });

    structure<Matrix, const Format*, const uint8_t*, int, int, size_t, float*>(m, "Matrix");
    structure<Experts, std::optional<Matrix>, Matrix, Matrix, int, Activation, float>(m, "Experts");
    structure<Heads, int, int, int, float, float*, int, bool, float*, float, bool, Ints>(m, "Heads");
    structure<Update, float*, int, size_t>(m, "Update");
    structure<Strided, float*, size_t, int>(m, "Strided");
    structure<Routing, int, int, Score, float*, bool, float, Ints>(m, "Routing");
    structure<Mixing, float*, float*, float, int>(m, "Mixing");
    structure<Ngrams, int64_t*, Ints, Ints, int, int, int>(m, "Ngrams");
    structure<Pooling, float*, float*, int>(m, "Pooling");
    structure<Recent, uint8_t*, uint8_t*, size_t, size_t, size_t, size_t, int>(m, "Recent");
    structure<Blocks, int, uint16_t*, size_t, Ints, int>(m, "Blocks");
    structure<Pages, uint8_t*, size_t, bool>(m, "Pages");
    structure<Recurrence, bool, int, int, int, int, float*, float*, float*, float*, float*, float*, float, bool>(
        m, "Recurrence");
    structure<States, float*, size_t>(m, "States");
    structure<Batch, Ints, Ints, Ints, Ints, Ints, Ints, Ints, int, int, int, int, Ints>(m, "Batch");
    structure<Sequences, Ints, Ints, Ints, Ints, Ints, Ints, Settings*, Ints, float*, Ints, Ints, Ints, Ints, Ints, int,
              int, int>(m, "Sequences");

    nb::class_<Operation>(m, "Operation");
    nb::class_<Program>(m, "Program").def(nb::init<std::vector<Operation>>());
    nb::class_<Callback>(m, "Callback")
        .def(nb::init<Engine&, Operation>(), nb::keep_alive<1, 2>())
        .def("addresses", [](Callback& self) {
            return std::pair(reinterpret_cast<uintptr_t>(&Callback::call), reinterpret_cast<uintptr_t>(&self));
        });
    m.def("feed", operation(&Engine::feed));
    m.def("embed", operation(&Engine::embed));
    m.def("norm", operation(&Engine::norm));
    m.def("fetch", operation(&Engine::fetch));
    m.def("merge", operation(&Engine::merge));
    m.def("blend", operation(&Engine::blend));
    m.def("collapse", operation(&Engine::collapse));
    m.def("hash_ngrams", operation(&Engine::hash_ngrams));
    m.def("gate_values", operation(&Engine::gate_values));
    m.def("add_convolved", operation(&Engine::add_convolved));
    m.def("remember", operation(&Engine::remember));
    m.def("pool_blocks", operation(&Engine::pool_blocks), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg().none());
    m.def("select", operation(&Engine::select));
    m.def("attend_latent", operation(&Engine::attend_latent));
    m.def("pair", operation(&Engine::pair));
    m.def("keep", operation(&Engine::keep));
    m.def("linear", operation(&Engine::linear));
    m.def("activate", operation(&Engine::activate));
    m.def("attend", operation(&Engine::attend));
    m.def("recur", operation(&Engine::recur));
    m.def("commit", operation(&Engine::commit));
    m.def("route", operation(&Engine::route));
    m.def("experts", operation(&Engine::experts));
    m.def("sample", operation(&Engine::sample));
    m.def("propose", operation(&Engine::propose));
    m.def("look_up", operation(&Engine::look_up));

    nb::class_<Engine>(m, "Engine")
        .def("__init__",
             [](Engine* self, int isa, int threads) { new (self) Engine(*runnable().at(isa).second, threads); })
        .def("formats",
             [](Engine& self) {
                 nb::dict addresses;
                 for (int i = 0; i < self.isa.format_count; i++)
                     addresses[nb::int_(self.isa.formats[i].type)] = reinterpret_cast<uintptr_t>(self.isa.formats + i);
                 return addresses;
             })
        .def("run", [](Engine& self, const Program& program) {
            nb::gil_scoped_release released;
            std::lock_guard lock(self.busy);
            for (const Operation& operation : program.operations) operation.run(self);
        });
    bind_placement(m);
    bind_dispatcher(m);
}
