// The Python module: the ledger, the limits and the collective backend.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "collectives.h"
#include "random.h"

namespace sim {

void run_with_cpu_kernel(const std::string& name);  // in device.cpp

namespace {

// Python objects are built outside the lock, since building one may run the garbage collector.
py::dict counters() {
  const auto [device, pinned, totals] = [] {
    Lock lock(bookkeeping);
    return std::tuple(ledger.device, ledger.pinned, ledger.totals);
  }();
  py::dict fields;
  fields["live_bytes"] = device.live;
  fields["peak_bytes"] = device.peak;
  fields["pinned_live_bytes"] = pinned.live;
  fields["pinned_peak_bytes"] = pinned.peak;
  fields["pinned_allocations"] = totals.pinned_allocations;
  fields["bytes_to_device"] = totals.to_device.bytes;
  fields["bytes_to_host"] = totals.to_host.bytes;
  fields["blocking_copies_to_device"] = totals.to_device.blocking_copies;
  fields["blocking_copies_to_host"] = totals.to_host.blocking_copies;
  fields["blocking_bytes_to_device"] = totals.to_device.blocking_bytes;
  fields["blocking_bytes_to_host"] = totals.to_host.blocking_bytes;
  fields["host_syncs"] = totals.host_syncs;
  fields["collective_bytes"] = totals.collective_bytes;
  fields["races"] = totals.races;
  return fields;
}

void reset_counters() {
  Lock lock(bookkeeping);
  ledger.totals = {};
  ledger.device.reset_peaks();
  ledger.pinned.reset_peaks();
}

template <Usage Ledger::*memory>
void set_limit(std::optional<int64_t> bytes) {
  Lock lock(bookkeeping);
  (ledger.*memory).limit = bytes.value_or(kUnlimited);
}

// Starts or stops the log, and returns what it held.
std::vector<LogEntry> set_logging(bool enabled) {
  Lock lock(bookkeeping);
  ledger.logging = enabled;
  return std::exchange(ledger.entries, {});
}

void mark(const std::string& label) {
  Lock lock(bookkeeping);
  ledger.log("mark", label, current_stream());
}

c10::intrusive_ptr<c10d::Backend> collective_backend(c10::intrusive_ptr<c10d::Backend> gloo) {
  return c10::make_intrusive<CollectiveBackend>(std::move(gloo));
}

}  // namespace

PYBIND11_MODULE(simdevice_native, module) {
  module.attr("DEVICE_COUNT") = kDeviceCount;
  module.def("counters", counters);
  module.def("reset_counters", reset_counters);
  module.def("set_capacity", set_limit<&Ledger::device>);
  module.def("set_pinned_limit", set_limit<&Ledger::pinned>);
  module.def("set_logging", set_logging);
  module.def("mark", mark);
  module.def("run_with_cpu_kernel", run_with_cpu_kernel);
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("collective_backend", collective_backend);
}

}  // namespace sim
