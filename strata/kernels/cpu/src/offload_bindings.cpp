// The Python bindings of expert offloading.
#include "bindings.h"
#include "dispatcher.h"

namespace {

using Ints = Passed<int32_t*>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_reader(nb::module_& m) {
    nb::exception<ReadError>(m, "ReadError", nb::module_::import_("strata.errors").attr("RunnerError"));
    structure<ExpertFile, std::string, int, ReadMode, int64_t, int64_t>(m, "ExpertFile");
    structure<Extent, int, int64_t, int64_t, int64_t, int64_t>(m, "Extent");
    structure<StoredLayer, int, std::vector<Extent>, uint8_t*, int64_t>(m, "StoredLayer");
    nb::class_<ExpertReader>(m, "ExpertReader")
        .def(
            "__init__",  // The last argument owns the memory and the descriptors, which must outlive the threads.
            [](ExpertReader* self, std::vector<ExpertFile> files, std::vector<StoredLayer> layers, int threads,
               nb::handle) { new (self) ExpertReader(std::move(files), std::move(layers), threads); },
            nb::keep_alive<1, 5>())
        .def("bytes_read", &ExpertReader::bytes_read)
        .def("seconds_waited", &ExpertReader::seconds_waited);
}

nb::tuple statistics(Placement& placement) {
    const Statistics totals = placement.statistics();
    return nb::make_tuple(totals.routes, totals.hits, totals.computed, totals.uploads, totals.prefetched,
                          totals.prefetches_used, totals.streamed, totals.file_routes);
}

nb::list occupancy(Placement& placement) {
    nb::list pools;
    for (const Occupancy& pool : placement.occupancy())
        pools.append(nb::make_tuple(pool.vram, pool.ram, pool.duplicates, pool.uploads));
    return pools;
}

}  // namespace

void bind_placement(nb::module_& m) {
    bind_reader(m);
    m.attr("MAILBOX_CODES") = nb::make_tuple(ROUTE, STREAM, STREAM_ROUTED, NO_PREDICTION, PREDICTED_FOR_UPLOADS,
                                             PREDICTED_FOR_READS, UPLOAD, ELSEWHERE, LATER, FAILED);
    m.attr("STAGING_SECTIONS") = Staging::SECTIONS;
    structure<Choices, int32_t*, int, int>(m, "Choices");
    structure<PoolSizes, int, int, int, int>(m, "PoolSizes");
    structure<Scoring, double, double, double, double>(m, "Scoring");
    nb::class_<Placement>(m, "Placement")
        .def(nb::init<std::vector<std::pair<int, int>>, std::vector<PoolSizes>, Scoring, bool, ExpertReader*>(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<1, 6>())
        .def("restart", &Placement::restart, nb::arg().none(), WithoutGil())
        .def(
            "fill_vram", [](Placement& self, int layer, Ints::Type slots) { self.fill_vram(layer, Ints::get(slots)); },
            WithoutGil())
        .def("fill_ram", &Placement::fill_ram, WithoutGil())
        .def("route",
             [](Placement& self, int layer, Choices ids, Choices predicted, Ints::Type slots, Ints::Type prefetch) {
                 self.route(layer, ids, predicted, Ints::get(slots), Ints::get(prefetch));
             })
        .def("stream",
             [](Placement& self, int layer, int first, int last, Ints::Type routed, Ints::Type slots) {
                 self.stream({layer, first, last}, Ints::get(routed), Ints::get(slots));
             })
        .def("wait_for", &Placement::wait_for, WithoutGil())
        .def("exchange_fixed", &Placement::exchange_fixed)
        .def("resize", &Placement::resize)
        .def("set_workspace", &Placement::set_workspace)
        .def("observe", &Placement::observe)
        .def("choose_seeds", &Placement::choose_seeds)
        .def("rebalance", &Placement::rebalance)
        .def("num_experts", &Placement::num_experts)
        .def("ram_slots", [](Placement& self, int layer) { return reinterpret_cast<uintptr_t>(self.ram_slots(layer)); })
        .def("counts", &Placement::counts)
        .def("statistics", &statistics)
        .def("learned_weight", &Placement::learned_weight)
        .def("occupancy", &occupancy)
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
    using I = int32_t*;
    structure<Mailbox, I, I, I, float*, I, float*, I, I, I, I, I, I, I, float*, I>(m, "Mailbox");
    structure<RoutedLayer, Experts, int, int, int, bool>(m, "RoutedLayer");
    structure<Staging, uint8_t*, int64_t>(m, "Staging");
    nb::class_<Dispatcher>(m, "Dispatcher")
        .def(
            "__init__",  // The last argument owns the memory, which must outlive the thread.
            [](Dispatcher* self, Engine& engine, Placement& placement, std::vector<RoutedLayer> layers, Mailbox mailbox,
               std::optional<Staging> staging,
               nb::handle) { new (self) Dispatcher(engine, placement, std::move(layers), mailbox, staging); },
            nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<1, 2>(),
            nb::keep_alive<1, 3>(), nb::keep_alive<1, 7>())
        .def("wake", &Dispatcher::wake)
        .def("rest", &Dispatcher::rest)
        .def("close", &Dispatcher::close, WithoutGil())
        .def("error", &Dispatcher::error)
        .def("seconds", &Dispatcher::seconds);
}
