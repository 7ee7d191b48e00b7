#include "cpu/isa.hpp"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "core/message.hpp"
#include "tolva/settings.hpp"

namespace tolva {
namespace detail::cpu {
namespace {

std::string_view isa_name(Isa isa) {
  constexpr std::array<std::string_view, 4> names = {"baseline", "avx2", "avx512", "neon"};
  return names[static_cast<std::size_t>(isa)];
}

bool processor_has([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::avx512) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return true;
}

Isa choose_isa() {
  using enum Isa;
  const char* variable = std::getenv("TOLVA_ISA");
  const std::string_view wanted = variable != nullptr ? variable : "";
  Isa best = baseline;
  std::string usable;
  for (const Isa isa : {TOLVA_BUILT_ISAS}) {
    if (!processor_has(isa)) continue;
    // Every aarch64 processor has NEON, so there it is the baseline.
    if (wanted == isa_name(isa) || (wanted == "baseline" && isa == neon)) return isa;
    best = isa;
    usable += concat(usable.empty() ? "" : ", ", isa_name(isa));
  }
  if (usable.empty()) fail<RuntimeError>("this build has no kernels that this processor can run");
  if (!wanted.empty()) {
    fail<ValueError>("TOLVA_ISA must be one of ", usable, " on this machine but is '", wanted, "'");
  }
  return best;
}

std::size_t cache_size(int level, std::size_t typical) {
  const long size = sysconf(level);
  return size > 0 ? static_cast<std::size_t>(size) : typical;
}

}  // namespace

Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

bool has_bfloat16_dot() {
#ifdef __x86_64__
  return active_isa() == Isa::avx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

const CacheSizes& cache_sizes() {
  static const CacheSizes sizes{cache_size(_SC_LEVEL1_DCACHE_SIZE, 32 << 10),
                                cache_size(_SC_LEVEL2_CACHE_SIZE, 512 << 10),
                                cache_size(_SC_LEVEL3_CACHE_SIZE, 8 << 20)};
  return sizes;
}

}  // namespace detail::cpu

std::string_view instruction_set() { return detail::cpu::isa_name(detail::cpu::active_isa()); }

}  // namespace tolva
