// The constants of the cost estimates are rough figures from an H100. They only have to rank the methods.
#include "sparse/cuda/plan.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <optional>

#include "core/layout.hpp"
#include "sparse/cuda/backend.hpp"

namespace tolva::detail::sparse {
namespace {

constexpr std::array<std::string_view, 6> method_names = {"direct", "even",  "vector",
                                                          "gather", "panel", "tiles"};
std::atomic<int> preferred_method = -1;

int power_of_two_for(double count, int least, int most) {
  int power = least;
  while (power < most && power < count) power *= 2;
  return power;
}

int power_of_two_dividing(std::int64_t value, int most) {
  return static_cast<int>(std::min<std::int64_t>(value & -value, most));
}

double real(std::int64_t count) { return static_cast<double>(count); }

class Planner {
 public:
  Planner(const Product& product, const cuda::DeviceInfo& device)
      : product_(product), p_(product.params), a_(p_.a), device_(device) {}

  CudaPlan choose() const {
    if (const int preferred = preferred_method; preferred >= 0) {
      if (auto plan = plan_for(static_cast<Method>(preferred))) return *plan;
    }
    const bool few_columns = p_.columns == 1 || (!x_along_columns_ && p_.columns < 8);
    std::optional<CudaPlan> best;
    if (!has_even_rows()) {
      best = few_columns ? vector() : gather();
    } else if (!few_columns && real(product_.rows()) * real(p_.columns) >= 8192.0 * device_.multiprocessors) {
      best = even();
    }
    if (!best) best = direct();
    if (p_.columns < 16) return *best;
    // A panel pays only where rows of blocks are too low to make up for reading x once for each.
    std::optional<CudaPlan> tiled = tiles();
    std::optional<CudaPlan> paneled =
        !tiled || (has_tensor_cores() && a_.block_rows % 32 != 0) ? panel() : std::nullopt;
    for (std::optional<CudaPlan>* other : {&tiled, &paneled}) {
      if (*other && (*other)->cycles < best->cycles) best = std::move(*other);
    }
    return *best;
  }

 private:
  std::optional<CudaPlan> plan_for(Method method) const {
    if (method == Method::even) return even();
    if (method == Method::vector) return vector();
    if (method == Method::gather) return gather();
    if (method == Method::panel) return panel();
    return method == Method::tiles ? tiles() : direct();
  }

  bool has_even_rows() const {
    return checked_ && real(product_.index.inspection->longest_row) <= 2 * mean_row_ + 16;
  }

  // Only the direct kernel can tell a faulty row of integers from the others; the rest let a NaN spread.
  bool can_mark_faults() const { return checked_ || !is_integer(product_.dtype); }

  bool has_tensor_cores() const {
    return is_half(product_.dtype) && device_.arch >= 80 && a_.block_rows % 16 == 0 &&
           a_.block_columns % 16 == 0;
  }

  // The elements of `operand` that move as one along the rows or the first column mode: all that fit, or 1.
  int pack_of(const Strided& operand, bool along_rows, std::int64_t extent) const {
    const auto& [first, second, third] = operand.column_strides;
    const std::int64_t others = extent | second | third | (along_rows ? first : operand.row_stride);
    const int widest = std::min(16 / size_, 8);
    const bool adjacent = (along_rows ? operand.row_stride : first) == 1;
    return adjacent && alignment_of(operand.data) == 16 && others % widest == 0 ? widest : 1;
  }

  int x_pack() const {
    return pack_of(p_.x, x_along_rows_, x_along_rows_ ? product_.depth() : p_.extents[0]);
  }

  // Unless it is given a bound on registers, the compiler takes so many that few warps fit. The bound is
  // tuned for the plainest kernels; the others get twice as many.
  CudaPlan start(Method method, KernelSpec kernel, int registers) const {
    const bool is_plain = checked_ && product_.epilogue == nullptr && p_.extents[1] == 1 &&
                          product_.dtype == DType::float32 && product_.index.type == DType::int32;
    if (registers < 128)
      registers = is_plain ? registers : product_.dtype == DType::float32 ? std::max(registers, 72) : 128;
    kernel.value = product_.dtype;
    kernel.index = product_.index.type;
    kernel.epilogue = product_.epilogue;
    kernel.min_blocks = std::clamp(65536 / (kernel.threads * registers), 1,
                                   std::min(16, device_.threads_per_multiprocessor / kernel.threads));
    int wide_tensors = 0;
    for (int slot = 0; product_.epilogue != nullptr && slot < product_.epilogue->tensor_count(); ++slot) {
      if (product_.tensor_types[slot] != product_.dtype) wide_tensors |= 1 << slot;
    }
    kernel.settings.reserve(24);
    kernel.with({{"block_rows", a_.block_rows},
                 {"block_columns", a_.block_columns},
                 {"batched", p_.extents[1] > 1},
                 {"has_bias", p_.bias.data != nullptr},
                 {"wide_tensors", wide_tensors}});
    return {method, std::move(kernel)};
  }

  static KernelSpec spec(std::string_view header, std::string_view function, std::string_view params,
                         int threads) {
    return {.header = header, .function = function, .params = params, .threads = threads};
  }

  // What it costs to read x where it lies, once for every `height` rows.
  double gather_cycles(int height) const {
    const double panel_bytes = real(product_.depth()) * 256;
    const double bytes_per_cycle = panel_bytes <= 2e5 ? 72 : panel_bytes <= 2e6 ? 52 : 36;
    const double per_element = x_along_columns_ ? size_ / bytes_per_cycle : 1.0;
    return scalars_ * real(p_.columns) * (per_element / height + 1.0 / 64) / device_.multiprocessors;
  }

  // Returns the lanes that share a row's columns.
  int spread_columns(CudaPlan& plan, int most_packs, int most_lanes = 32) const {
    const int pack = std::min(pack_of(p_.x, false, p_.extents[0]), pack_of(p_.out, false, p_.extents[0]));
    const double packs = real(p_.columns) / pack;
    const int per_lane = packs >= 16 ? most_packs : 1;
    const int lanes =
        power_of_two_for(packs / per_lane, 1, std::min(most_lanes, pack * size_ == 16 ? 16 / per_lane : 32));
    plan.kernel.with({{"pack", pack}, {"packs", per_lane}, {"column_lanes", lanes}, {"checked", checked_}});
    plan.column_tiles = ceil_div(p_.columns, std::int64_t{pack} * per_lane * lanes);
    return lanes;
  }

  CudaPlan direct() const {
    const int height = largest_divisor(a_.block_rows, p_.columns == 1 && a_.block_columns > 1 ? 1
                                                      : size_ > 4                             ? 4
                                                                                              : 8);
    const double row_length = mean_row_ * real(a_.block_columns);
    const double row_groups = real(product_.rows() / height);
    CudaPlan plan = start(Method::direct, spec("direct.cuh", "direct_product", "ProductParams", 256),
                          height > 1 ? 128 : 64);
    // If columns are far apart, lanes lose nothing by sharing the entries instead, and more of them have
    // work.
    const bool by_entries = x_along_rows_ && row_length >= 32;
    const int column_lanes =
        spread_columns(plan, by_entries || (height == 1 && size_ >= 4) ? 2 : 1, by_entries ? 4 : 32);
    // Lanes share a row's entries when that makes whole lines of them, or when there are too few rows.
    const double groups = row_groups * real(plan.column_tiles);
    const double wanted = column_lanes < 8 ? 32 : 1024.0 * device_.multiprocessors / (groups * column_lanes);
    const bool streams = p_.columns == 1 && height == 1 && scalars_ > 65536.0 * device_.multiprocessors;
    const int unroll = height > 2 ? 2 : streams ? 8 : 4;
    const int entry_lanes =
        power_of_two_for(std::min(wanted, row_length / (streams ? 8 : 4)), 1, 32 / column_lanes);
    plan.kernel.with({{"height", height}, {"entry_lanes", entry_lanes}, {"unroll", unroll}});
    plan.row_tiles = ceil_div(product_.rows() / height * column_lanes * entry_lanes, plan.kernel.threads);
    plan.cycles = std::max(gather_cycles(height), 1000 * row_length / entry_lanes / unroll);
    return plan;
  }

  std::optional<CudaPlan> even() const {
    if (product_.has_blocks() || !checked_ || a_.entries == 0 ||
        std::max({a_.rows, a_.columns, a_.entries}) > 1 << 30) {
      return std::nullopt;
    }
    // When a tile of x's columns can stay in L1, a large thread block keeps a multiprocessor on one tile.
    const bool shares_all = product_.depth() <= 8192 && p_.columns >= 512 && product_.dtype == DType::float32;
    CudaPlan plan =
        start(Method::even, spec("even.cuh", "even_product", "ProductParams", shares_all ? 1024 : 128), 64);
    const int lanes = spread_columns(plan, size_ >= 4 ? 2 : 1);
    if (lanes < 8) return std::nullopt;
    plan.kernel.with({{"unroll", sum_size_ > 4 ? 2 : 4}});
    plan.row_tiles = ceil_div(a_.rows * lanes, plan.kernel.threads);
    plan.cycles = gather_cycles(1);
    return plan;
  }

  std::optional<CudaPlan> vector() const {
    if (product_.has_blocks() || !can_mark_faults()) return std::nullopt;
    const int capacity = plan_tiling(a_, device_).capacity;
    // Uneven rows mostly come with scattered columns, which want more threads in flight.
    const bool scattered = checked_ && capacity == 1024;
    CudaPlan plan =
        start(Method::vector, spec("balanced.cuh", "vector_product", "BalancedParams", scattered ? 256 : 128),
              scattered ? 40 : 64);
    plan.kernel.with({{"checked", checked_}, {"x_along_rows", p_.x.row_stride == 1}, {"capacity", capacity}});
    plan.column_tiles = p_.columns;
    plan.cycles = gather_cycles(1);
    return plan;
  }

  std::optional<CudaPlan> gather() const {
    if (product_.has_blocks() || !can_mark_faults()) return std::nullopt;
    const int capacity = plan_tiling(a_, device_).capacity;
    CudaPlan plan =
        start(Method::gather,
              spec("balanced.cuh", "gather_product", "BalancedParams", capacity == 1024 ? 128 : 256), 64);
    spread_columns(plan, 1);
    plan.kernel.with({{"unroll", 4}, {"longest_alone", 32}, {"capacity", capacity}});
    plan.cycles = 1.25 * gather_cycles(1);
    return plan;
  }

  // Completes a kernel that passes x and its results through shared memory. Returns the bytes of ResultTile.
  std::int64_t add_tile_settings(CudaPlan& plan, int rows, int width, int depth, int stages) const {
    const bool out_along_rows = p_.out.row_stride == 1 && p_.out.column_strides[0] != 1;
    const int out_pack =
        pack_of(p_.out, out_along_rows, out_along_rows ? product_.rows() | rows : p_.extents[0]);
    plan.kernel.with({{"width", width},
                      {"depth", depth},
                      {"stages", stages},
                      {"x_along_rows", x_along_rows_},
                      {"x_pack", x_pack()},
                      {"out_along_rows", out_along_rows},
                      {"out_pack", out_pack}});
    plan.row_tiles = ceil_div(product_.rows(), rows);
    plan.column_tiles = ceil_div(p_.columns, width);
    const int line = round_up((out_along_rows ? rows : width) * sum_size_, 16) + (out_along_rows ? 16 : 32);
    return std::int64_t{line} * (out_along_rows ? width : rows);
  }

  // The bytes of HalfTile.
  int half_tile_bytes(int depth, int width) const {
    return 2 * (x_along_rows_ ? (depth + 8) * width : depth * (width + 8));
  }

  std::optional<CudaPlan> tiles() const {
    const bool tensor_cores = has_tensor_cores();
    const bool floats =
        product_.dtype == DType::float32 && a_.block_rows % 8 == 0 && a_.block_columns % 4 == 0;
    if (!(tensor_cores || floats) || alignment_of(p_.values) < 16) return std::nullopt;
    const int height = power_of_two_dividing(a_.block_rows, 64);
    const int depth = power_of_two_dividing(a_.block_columns, tensor_cores ? 64 : 16);
    const int warp_height = std::min(height, tensor_cores ? 32 : 16);
    const int warp_width = tensor_cores ? 64 : 2048 / warp_height;
    const int warps_down = height / warp_height;
    // 256 columns, or fewer if that would leave multiprocessors idle.
    const bool is_small = real(product_.rows() / height) * real(p_.columns) < 512.0 * device_.multiprocessors;
    const int widest = is_small || (floats && height == 64) ? 128 : 256;
    const int width = p_.columns <= warp_width ? warp_width : std::max(warp_width, widest);
    const int stages = (tensor_cores ? depth == 64 : height <= 16) ? 2 : 3;
    CudaPlan plan =
        start(Method::tiles,
              spec("tiles.cuh", "tile_product", "ProductParams", 32 * warps_down * width / warp_width),
              tensor_cores && x_pack() > 1 ? 128 : 168);
    plan.kernel.with({{"height", height}, {"warp_height", warp_height}});
    const int stage_bytes =
        tensor_cores ? half_tile_bytes(depth, width) + height * (depth + 8) * 2
                     : 4 * (width * (depth + (x_along_rows_ && depth > 4 ? 4 : 0)) + height * (depth + 4));
    plan.shared_bytes = std::max<std::int64_t>(add_tile_settings(plan, height, width, depth, stages),
                                               8 * width + stages * stage_bytes);
    if (plan.shared_bytes > device_.shared_bytes_per_block) return std::nullopt;

    const double columns = real(plan.column_tiles * width);
    const double bytes_per_column = std::max(size_ * depth, x_along_rows_ ? 48 : 0);
    const double loading = scalars_ / height / depth * columns * bytes_per_column / (tensor_cores ? 19 : 28);
    const double arithmetic = scalars_ * columns / (tensor_cores ? 1024 : 96);
    plan.cycles = std::max(loading, arithmetic) /
                  real(std::min<std::int64_t>(plan.row_tiles * plan.column_tiles, device_.multiprocessors));
    return plan;
  }

  std::optional<CudaPlan> panel() const {
    if (!can_mark_faults() || a_.entries == 0) return std::nullopt;
    std::optional<CudaPlan> best;
    for (const int warps : {32, 24, 16, 12, 8, 4}) {
      if (warps > 16 && (product_.has_blocks() || product_.dtype != DType::float32)) continue;
      std::optional<CudaPlan> plan = panel(warps);
      if (plan && (!best || plan->cycles < best->cycles)) best = std::move(plan);
    }
    return best;
  }

  std::optional<CudaPlan> panel(int warps) const {
    constexpr int stages = 2;
    const bool tensor_cores = has_tensor_cores();
    const int strip_rows = tensor_cores ? 32 : product_.has_blocks() ? 16 : 8;
    const int height =
        tensor_cores ? power_of_two_dividing(a_.block_rows, 32) : largest_divisor(a_.block_rows, 16);
    const int groups = strip_rows / height;
    const int width = tensor_cores ? 64 : 32 * 16 / sum_size_;
    const int record_width = tensor_cores ? 16 : 1;
    const int value_bytes = height * record_width * (tensor_cores ? size_ : sum_size_);
    const int record_bytes = round_up(value_bytes + 4, value_bytes >= 16 ? 16 : 8);
    const std::int64_t strips = ceil_div(product_.rows(), std::int64_t{groups} * height);
    const double records = scalars_ / (height * record_width);

    // The deepest chunk that leaves each warp room for well above its mean number of records.
    const int shared = device_.shared_bytes_per_block;
    const int header_bytes = 8 * width + 128;
    const auto tile_bytes = [&](int depth) {
      return tensor_cores ? half_tile_bytes(depth, width) : depth * (x_along_rows_ ? 528 : 512);
    };
    const auto buffer_bytes = [&](int depth) {
      return ((shared - header_bytes) / stages - tile_bytes(depth)) / warps / 16 * 16;
    };
    const auto mean_records = [&](int depth) {
      return records / real(strips * ceil_div(product_.depth(), depth));
    };
    // The records of a block come together.
    const auto spread = [&](int depth) {
      return std::sqrt(mean_records(depth) * real(a_.block_columns / record_width));
    };
    int depth = tensor_cores ? 256 : 192;
    while (depth > 32 &&
           buffer_bytes(depth) < record_bytes * (1.2 * mean_records(depth) + 2 * spread(depth) + 1)) {
      depth = depth == 192 ? 128 : depth / 2;
    }
    const std::int64_t chunks = ceil_div(product_.depth(), depth);
    if (chunks > 512 || std::max(records, real(strips * chunks * groups)) > 1 << 30 ||
        buffer_bytes(depth) < 64)
      return std::nullopt;

    // The copy engine takes whole lines as they are, and is slow on short ones.
    const bool has_lines = x_along_rows_
                               ? tensor_cores
                               : size_ == sum_size_ && (p_.extents[1] == 1 || p_.extents[0] % width == 0);
    const bool bulk = device_.arch >= 90 && has_lines && x_pack() > 1;
    const double own = mean_records(depth);
    CudaPlan plan = start(Method::panel, spec("panel.cuh", "panel_product", "PanelParams", 32 * warps), 1024);
    plan.kernel.with(
        {{"tensor_cores", tensor_cores},
         {"bulk", bulk},
         {"height", height},
         {"groups", groups},
         {"record_bytes", record_bytes},
         {"buffer_bytes", buffer_bytes(depth)},
         {"unroll", own >= 6 * groups && (height == 1 || (x_along_rows_ && sum_size_ == 4)) ? 2 : 1}});
    plan.shared_bytes = shared;
    if (add_tile_settings(plan, warps * groups * height, width, depth, stages) + header_bytes > shared)
      return std::nullopt;
    plan.regrouping = {std::llround(records), record_bytes, static_cast<int>(strips), groups,
                       static_cast<int>(chunks)};

    // The work on a chunk is bound by shared memory or arithmetic, or by the latencies of its busiest warp.
    const double excess = 1.5 * spread(depth);
    const double per_record = std::max(5.5, height * 1.25);
    const double loading = (tile_bytes(depth) + own * warps * record_bytes) / 24;
    const double work =
        std::max((own + excess / 3) * warps * per_record, (own + excess) * (80 + 2 * per_record));
    const double per_chunk = 400 + (bulk ? std::max(loading, work) : 0.8 * loading + work);
    const double waves = real(ceil_div(plan.row_tiles * plan.column_tiles, device_.multiprocessors));
    plan.cycles = waves * (real(chunks) * per_chunk + 25 * warps * strip_rows) + 12000;
    // A row far above the mean holds up its whole thread block.
    if (checked_)
      plan.cycles += std::max(real(product_.index.inspection->longest_row) - 2 * mean_row_, 0.0) * 80;
    return plan;
  }

  const Product& product_;
  const ProductParams& p_;
  const Pattern& a_;
  const cuda::DeviceInfo& device_;
  const int size_ = item_size(product_.dtype);
  const int sum_size_ = item_size(accumulator_type(product_.dtype));
  const bool checked_ = product_.index.inspection != nullptr;
  const bool x_along_columns_ = p_.x.column_strides[0] == 1;
  const bool x_along_rows_ = p_.x.row_stride == 1 && !x_along_columns_;
  const double scalars_ = real(a_.entries * a_.block_rows * a_.block_columns);
  const double mean_row_ = real(a_.entries) / real(a_.rows);
};

}  // namespace

CudaPlan plan_product(const Product& product, const cuda::DeviceInfo& device) {
  return Planner(product, device).choose();
}

void prefer_method(std::string_view name) {
  const auto* found = std::ranges::find(method_names, name);
  if (found == method_names.end() && !name.empty())
    fail<ValueError>("sparse: there is no kernel named '", name, "'");
  preferred_method = name.empty() ? -1 : static_cast<int>(found - method_names.begin());
}

std::string_view name_of(Method method) { return method_names[static_cast<std::size_t>(method)]; }

}  // namespace tolva::detail::sparse
