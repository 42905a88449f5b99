// Sees the graph of every evaluation, and reports what Metal would refuse. metal_rules.py builds and loads it.
#include <dlfcn.h>
#include <atomic>
#include <mutex>
#include <set>
#include <unordered_set>
#include "mlx/allocator.h"
#include "mlx/primitives.h"
using namespace mlx::core;
using Names = std::set<std::string>;

static void (*report)(const char*, const char*, long);
static int cpu_stream = -1;
static size_t largest_buffer;
static std::atomic<long> live, most_live, evaluations, steps;
static std::mutex lock;
static Names seen;
static const Names HOST = {"Load", "AllReduce", "AllGather", "Send", "Recv", "ReduceScatter"};
static const Names NO_KERNEL = {"Cholesky", "Inverse", "QRF", "SVD", "Eig", "Eigh", "LUF"};

static bool pending(const array& a) { return a.status() == array::Status::unscheduled && a.has_primitive(); }
static bool on_gpu(const array& a) {
  return a.primitive().stream().index != cpu_stream && !HOST.count(a.primitive().name());
}
static std::string type(const array& a) {
  return std::string(1, "buifcV"[int(kindof(a.dtype()))]) + std::to_string(8 * a.itemsize());
}

// Returns the arrays whose layout can be judged only once they are scheduled.
static std::vector<std::pair<std::string, array>> inspect(const std::vector<array>& outputs) {
  std::vector<std::pair<std::string, array>> later;
  std::vector<const array*> stack, awaited;
  std::unordered_set<std::uintptr_t> visited;
  const array* first = nullptr;  // transforms.cpp, eval_impl: the first output's stream waits for the others
  for (auto& o : outputs) {
    if (!pending(o)) continue;
    if (!first) first = &o;
    if (on_gpu(*first) && !on_gpu(o)) awaited.push_back(&o);
    stack.push_back(&o);
  }
  evaluations += first != nullptr;
  std::string waiter = "eval";
  while (!stack.empty()) {
    const array& a = *stack.back();
    stack.pop_back();
    if (!visited.insert(a.id()).second) continue;
    for (auto& in : a.inputs()) {
      if (pending(in)) stack.push_back(&in);
    }
    if (!on_gpu(a)) continue;
    steps++;
    std::string name = a.primitive().name(), kind = name.substr(0, name.rfind("Compiled", 0) ? 99 : 8);
    for (auto& in : a.inputs()) {
      if (pending(in) && !on_gpu(in)) awaited.push_back(&in), waiter = name;
      if (in.dtype() == float64) report("float64", name.c_str(), 0);
      if (name != "Concatenate" || &in == &a.inputs()[0]) kind += " " + type(in);
    }
    { std::lock_guard<std::mutex> hold(lock); seen.insert(kind + " > " + type(a)); }
    if (a.dtype() == float64) report("float64", name.c_str(), 0);
    if (a.ndim() == 9 && name == "ArcTanh")  // the marks of _attention
      throw std::runtime_error("[ScaledDotProductAttentionVJP] NYI: attention sinks");
    if (a.ndim() == 9 && name == "ArcSinh")
      throw std::runtime_error("[scaled_dot_product_attention] the vector kernels do not produce a logsumexp");
    if (NO_KERNEL.count(name)) report("no-kernel", name.c_str(), 0);
    if (!name.rfind("Scatter", 0) && a.itemsize() == 8) report("64-bit-scatter", name.c_str(), 0);
    // metal/compiled.cpp, build_kernel. Constants take no buffer, so this errs on the safe side.
    if (long n = a.inputs().size() + a.siblings().size() + 4; !name.rfind("Compiled", 0) && n > 31)
      report("31-buffers", "Compiled", n);
    if (name == "AddMM" && a.shape(-1) == 1 && a.shape(-2) > 1) later.emplace_back(name, a.inputs()[2]);
    if (name == "View" && a.itemsize() > a.inputs()[0].itemsize()) later.emplace_back(name, a);
  }
  // The watchdog: what the CPU must finish before a command buffer that is already queued can go on.
  Names slow;
  long bytes = 0;
  for (visited.clear(); !awaited.empty();) {
    const array& a = *awaited.back();
    awaited.pop_back();
    if (!visited.insert(a.id()).second) continue;
    std::string name = a.primitive().name();
    if (name == "Load") bytes += a.nbytes();
    slow.insert(name == "Load" ? "disk" : HOST.count(name) ? "network" : "cpu");
    for (auto& in : a.inputs()) {
      if (pending(in) && !on_gpu(in)) awaited.push_back(&in);
    }
  }
  for (auto& what : slow) report(("gpu-waits-for-" + what).c_str(), waiter.c_str(), bytes);
  return later;
}

static void run(const char* symbol, std::vector<array> outputs) {
  auto later = report ? inspect(outputs) : decltype(inspect(outputs)){};
  ((void (*)(std::vector<array>))dlsym(RTLD_NEXT, symbol))(std::move(outputs));
  for (auto& [name, a] : later) {
    // metal/matmul.cpp, gemv_axbpy: it walks down the rows of c with the stride of its columns.
    if (name == "AddMM" && a.strides().back() != a.strides()[a.ndim() - 2])
      report("addmm-one-column", "AddMM", a.strides().back());
    if (name == "View" && a.offset() % a.itemsize()) report("misaligned-view", "View", a.offset());
  }
}

struct Counting : allocator::Allocator {
  allocator::Allocator& real = ((allocator::Allocator & (*)()) dlsym(RTLD_NEXT, "_ZN3mlx4core9allocator9allocatorEv"))();
  allocator::Buffer malloc(size_t size) override {
    if (largest_buffer && size > largest_buffer) throw std::runtime_error("[metal::malloc] over the maximum buffer size");
    if (long now = ++live; now > most_live) most_live = now;
    if (live > 499000) throw std::runtime_error("[metal::malloc] Resource limit (499000) exceeded.");
    return real.malloc(size);
  }
  void free(allocator::Buffer buffer) override { live--; real.free(buffer); }
  size_t size(allocator::Buffer buffer) const override { return real.size(buffer); }
};

namespace mlx::core {
void eval(std::vector<array> o) { run("_ZN3mlx4core4evalESt6vectorINS0_5arrayESaIS2_EE", std::move(o)); }
void async_eval(std::vector<array> o) { run("_ZN3mlx4core10async_evalESt6vectorINS0_5arrayESaIS2_EE", std::move(o)); }
allocator::Allocator& allocator::allocator() { static auto* counting = new Counting; return *counting; }
}

extern "C" void start(decltype(report) to, int stream, size_t largest) { report = to, cpu_stream = stream, largest_buffer = largest; }
extern "C" long figure(int which) { return which == 0 ? most_live : which == 1 ? evaluations : steps; }
extern "C" const char* kernels() {
  static std::string text;
  text.clear();
  for (auto& kind : seen) text += kind + "\n";
  return text.c_str();
}
