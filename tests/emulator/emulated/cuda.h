// As much of CUDA C++ as the kernels use, for g++. fibers.cpp runs the threads.

#include <utility>

namespace emulated {

struct Place {
  struct { unsigned x; } thread, block, grid;
};

// Constant, since a fiber runs one CUDA thread from start to end.
__attribute__((const)) Place place();
__attribute__((const)) void* shared_memory(const void* name, unsigned long bytes);
bool meet_block(bool vote);
// Gives a value to the warp, and returns all 32 lanes' values.
const unsigned long long* meet_warp(unsigned long long value);

// What a `__shared__` declaration is rewritten to.
template <typename Variables>
Variables& shared() {
  static char name;
  return *static_cast<Variables*>(shared_memory(&name, sizeof(Variables)));
}

constexpr int ARGUMENT_ROOM = 4096;

template <auto kernel, typename = decltype(kernel)>
struct Kernel;

template <auto kernel, typename... Arguments>
struct Kernel<kernel, void (*)(Arguments...)> {
  static constexpr long sizes[] = {sizeof(Arguments)..., 0};

  template <unsigned long... I>
  static void call(const char* arguments, std::index_sequence<I...>) {
    kernel(*reinterpret_cast<const Arguments*>(arguments + I * ARGUMENT_ROOM)...);
  }
  static void run(const char* arguments) {
    call(arguments, std::index_sequence_for<Arguments...>{});
  }
};

struct Entry {
  void (*run)(const char*);
  const long* argument_sizes;
};

template <typename T>
__attribute__((no_sanitize("kernel-address", "undefined"))) T from_lane(T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  const unsigned long long* lanes = meet_warp(bits);
  if (lane < 32) __builtin_memcpy(&value, lanes + lane, sizeof value);
  return value;
}

}  // namespace emulated

#ifndef EMULATED_FIBERS
#define __device__ __attribute__((always_inline))
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (emulated::place().thread)
#define blockIdx (emulated::place().block)
#define gridDim (emulated::place().grid)

struct alignas(16) int4 { int x, y, z, w; };

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double fabs(double a) { return __builtin_fabs(a); }
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a > b ? a : b; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <typename T> T __ldg(const T* address) { return *address; }
template <typename T> T __ldcg(const T* address) { return *address; }
template <typename T> T __ldcs(const T* address) { return *address; }

// Fibers take turns only where they meet, so all memory operations are atomic and in order.
inline void __threadfence() {}
inline void __threadfence_system() {}
inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
  return std::exchange(*address, *address + value);
}
inline unsigned long long atomicOr(unsigned long long* address, unsigned long long value) {
  return std::exchange(*address, *address | value);
}

inline void __syncthreads() { emulated::meet_block(false); }
inline void __syncwarp() { emulated::meet_warp(0); }
inline int __syncthreads_or(int vote) { return emulated::meet_block(vote); }
template <typename T> T __shfl_sync(unsigned, T value, int lane) {
  return emulated::from_lane(value, lane);
}
template <typename T> T __shfl_down_sync(unsigned, T value, int distance) {
  return emulated::from_lane(value, threadIdx.x % 32 + distance);
}
__attribute__((no_sanitize("kernel-address"))) inline unsigned __ballot_sync(unsigned, int vote) {
  const unsigned long long* lanes = emulated::meet_warp(vote != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(lanes[lane]) << lane;
  return ballot;
}
#endif
