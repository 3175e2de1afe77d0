// The Python module. Tensors arrive as addresses, which kernels.py has checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <mutex>
#include <string>

#include "engine.h"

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

struct SharedEngine : Engine {
    using Engine::Engine;
    std::mutex busy;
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

template <> struct Passed<Activation> {
    using Type = int;
    static Activation get(int number) { return Activation(number); }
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

}  // namespace

NB_MODULE(_native, m) {
    using Ints = int32_t*;
    m.attr("PAGE_TOKENS") = PAGE_TOKENS;
    m.attr("CONVOLUTION_TAPS") = CONVOLUTION_TAPS;
    m.attr("MAX_HEAD_SIZE") = MAX_HEAD_SIZE;
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (auto& [name, isa] : runnable()) names.push_back(name);
        return names;
    });

    structure<Matrix, const Format*, const uint8_t*, int, int>(m, "Matrix");
    structure<Experts, std::optional<Matrix>, Matrix, Matrix, int, Activation>(m, "Experts");
    structure<Heads, int, int, int, float, float*, int, bool, float*, float, bool>(m, "Heads");
    structure<Update, float*, int>(m, "Update");
    structure<Routing, int, int, bool, float*, bool, float>(m, "Routing");
    structure<Recurrence, bool, int, int, int, int, float*, float*, float*, float*, float*, float*, float>(
        m, "Recurrence");
    structure<States, float*, size_t>(m, "States");
    structure<Batch, Ints, Ints, Ints, Ints, Ints, Ints, int, int, int, int>(m, "Batch");
    structure<Sequences, Ints, Ints, Ints, Ints, Ints, Ints, Settings*, Ints, float*, int>(m, "Sequences");

    nb::class_<Operation>(m, "Operation");
    nb::class_<Program>(m, "Program").def(nb::init<std::vector<Operation>>());
    m.def("feed", operation(&Engine::feed));
    m.def("embed", operation(&Engine::embed));
    m.def("norm", operation(&Engine::norm));
    m.def("linear", operation(&Engine::linear));
    m.def("activate", operation(&Engine::activate));
    m.def("attend", operation(&Engine::attend));
    m.def("recur", operation(&Engine::recur));
    m.def("route", operation(&Engine::route));
    m.def("experts", operation(&Engine::experts));
    m.def("sample", operation(&Engine::sample));

    nb::class_<SharedEngine>(m, "Engine")
        .def("__init__",
             [](SharedEngine* self, int isa, int threads) {
                 new (self) SharedEngine(*runnable().at(isa).second, threads);
             })
        .def("formats",
             [](SharedEngine& self) {
                 nb::dict addresses;
                 for (int i = 0; i < self.isa.format_count; i++)
                     addresses[nb::int_(self.isa.formats[i].type)] = reinterpret_cast<uintptr_t>(self.isa.formats + i);
                 return addresses;
             })
        .def("run", [](SharedEngine& self, const Program& program) {
            nb::gil_scoped_release released;
            std::lock_guard lock(self.busy);
            for (const Operation& operation : program.operations) operation.run(self);
        });
}
