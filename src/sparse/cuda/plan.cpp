#include "sparse/cuda/plan.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <optional>

#include "core/layout.hpp"
#include "sparse/cuda/backend.hpp"

namespace tolva::detail::sparse {
namespace {

constexpr std::array<std::string_view, 6> method_names = {"direct", "even",  "vector",
                                                          "gather", "panel", "tiles"};
std::atomic<int> preferred_method = -1;

thread_local std::string tuning;
thread_local int tuned_method = -1;
int tune(const char* name, std::int64_t usual) {
  if (tuning.empty()) return static_cast<int>(usual);
  const auto at = tuning.find(concat(" ", name + 2, "="));
  return at != std::string::npos ? std::atoi(tuning.c_str() + tuning.find('=', at) + 1)
                                 : static_cast<int>(usual);
}

int power_of_two_for(double count, int least, int most) {
  int power = least;
  while (power < most && power < count) power *= 2;
  return power;
}

class Planner {
 public:
  Planner(const Product& product, const cuda::DeviceInfo& device)
      : product_(product), p_(product.params), a_(p_.a), device_(device) {}

  CudaPlan choose() const {
    if (const int preferred = tuning.empty() ? preferred_method.load() : tuned_method; preferred >= 0) {
      if (auto plan = plan_for(static_cast<Method>(preferred))) return *plan;
    }
    const bool few_columns = p_.columns == 1 || (!x_along_columns_ && p_.columns < 8);
    std::optional<CudaPlan> best;
    if (!has_even_rows()) {
      best = few_columns ? vector() : gather();
    } else if (!few_columns && product_.rows() * p_.columns >= 8192 * std::int64_t{device_.multiprocessors}) {
      best = even();
    }
    if (!best) best = direct();
    if (p_.columns < 16) return *best;
    for (std::optional<CudaPlan> other : {tiles(), panel()}) {
      if (other && other->cycles < best->cycles) best = std::move(other);
    }
    return *best;
  }

 private:
  std::optional<CudaPlan> plan_for(Method method) const {
    switch (method) {
      case Method::even:
        return even();
      case Method::vector:
        return vector();
      case Method::gather:
        return gather();
      case Method::panel:
        return panel();
      case Method::tiles:
        return tiles();
      case Method::direct:
        break;
    }
    return direct();
  }

  bool has_even_rows() const {
    return checked_ && static_cast<double>(product_.index.inspection->longest_row) <= 2 * mean_row_ + 16;
  }

  // Only the direct kernel can tell a faulty row of integers from the others; the rest let a NaN spread.
  bool can_mark_faults() const { return checked_ || !is_integer(product_.dtype); }

  bool has_tensor_cores() const {
    return is_half(product_.dtype) && device_.arch >= 80 && a_.block_rows % 16 == 0 &&
           a_.block_columns % 16 == 0;
  }

  // The elements of `operand` that move as one along the rows or the first column mode: 16 bytes' worth,
  // or 1.
  int pack_of(const Strided& operand, bool along_rows, std::int64_t extent) const {
    const auto& [first, second, third] = operand.column_strides;
    const std::int64_t others = extent | second | third | (along_rows ? first : operand.row_stride);
    const bool fits = (along_rows ? operand.row_stride : first) == 1 && alignment_of(operand.data) == 16 &&
                      others % widest_ == 0;
    return fits ? widest_ : 1;
  }

  CudaPlan start(Method method, std::string_view header, std::string_view function, std::string_view params,
                 int threads, int registers) const {
    const int min_blocks = std::clamp(65536 / (threads * tune("T_regs", registers)), 1,
                                      std::min(16, device_.threads_per_multiprocessor / threads));
    CudaPlan plan{method,
                  {header, function, params, product_.dtype, product_.index.type, threads, min_blocks}};
    plan.kernel.epilogue = product_.epilogue;
    int wide_tensors = 0;
    for (int slot = 0; product_.epilogue != nullptr && slot < product_.epilogue->tensor_count(); ++slot) {
      if (product_.tensor_types[slot] != product_.dtype) wide_tensors |= 1 << slot;
    }
    plan.kernel.settings.reserve(24);
    plan.kernel.with({{"block_rows", a_.block_rows},
                      {"block_columns", a_.block_columns},
                      {"batched", p_.extents[1] > 1},
                      {"has_bias", p_.bias.data != nullptr},
                      {"wide_tensors", wide_tensors}});
    return plan;
  }

  // What it costs to read x where it lies, once for every `height` rows.
  double gather_cycles(int height) const {
    const double elements = scalars_ / height * static_cast<double>(p_.columns);
    const std::int64_t panel_bytes = product_.depth() * 256;
    const double bytes_per_cycle = panel_bytes <= 200'000 ? 72 : panel_bytes <= 2'000'000 ? 52 : 36;
    const double per_element = x_along_columns_ ? size_ / bytes_per_cycle : 1.0;
    return (elements * per_element + scalars_ * static_cast<double>(p_.columns) / 64) /
           device_.multiprocessors;
  }

  // Returns the lanes that share a row.
  int spread_columns(CudaPlan& plan, int most_packs) const {
    const int pack =
        std::min({pack_of(p_.x, false, p_.extents[0]), pack_of(p_.out, false, p_.extents[0]), 8});
    const double packs = static_cast<double>(p_.columns) / pack;
    const int per_lane = tune("T_packs", packs >= 16 ? most_packs : 1);
    const int lanes =
        tune("T_lanes", power_of_two_for(packs / per_lane, 1, pack * size_ == 16 ? 16 / per_lane : 32));
    plan.kernel.with({{"pack", pack}, {"packs", per_lane}, {"column_lanes", lanes}, {"checked", checked_}});
    plan.column_tiles = ceil_div(p_.columns, pack * per_lane * lanes);
    return lanes;
  }

  CudaPlan direct() const {
    const int height = largest_divisor(a_.block_rows, p_.columns == 1 && a_.block_columns > 1 ? 1
                                                      : size_ > 4                             ? 4
                                                                                              : 8);
    CudaPlan plan = start(Method::direct, "direct.cuh", "direct_product", "ProductParams",
                          tune("T_threads", 256), sum_size_ > 4 || height > 1 ? 128 : 64);
    const int column_lanes = spread_columns(plan, height == 1 && size_ >= 4 ? 2 : 1);
    // Lanes share a row's entries when that makes whole lines of them, or when there are too few rows.
    const double groups = static_cast<double>(product_.rows() / height * plan.column_tiles);
    const double wanted = column_lanes < 8 ? 32 : 1024.0 * device_.multiprocessors / (groups * column_lanes);
    const double row_length = mean_row_ * static_cast<double>(a_.block_columns);
    const bool fills_device = groups * row_length > 65536.0 * device_.multiprocessors;
    const int entry_lanes =
        tune("T_entry_lanes",
             power_of_two_for(std::min(wanted, row_length / (fills_device ? 8 : 4)), 1, 32 / column_lanes));
    plan.kernel.with({{"height", height},
                      {"entry_lanes", entry_lanes},
                      {"unroll", tune("T_unroll", height > 2                        ? 2
                                                  : fills_device && p_.columns == 1 ? 8
                                                                                    : 4)}});
    plan.row_tiles = ceil_div(product_.rows() / height * column_lanes * entry_lanes, plan.kernel.threads);
    plan.cycles = gather_cycles(height);
    return plan;
  }

  std::optional<CudaPlan> even() const {
    if (product_.has_blocks() || !checked_ || product_.index.type != DType::int32 || a_.entries == 0 ||
        std::max(a_.rows, a_.entries) > 1 << 30) {
      return std::nullopt;
    }
    const std::optional<Lattice>& lattice =
        static_cast<const CudaInspection*>(product_.index.inspection)->lattice;
    // Without neighbours to share with, a large thread block keeps a multiprocessor on one tile of columns.
    const bool shares_all = !lattice && product_.depth() <= 8192 && p_.columns >= 512;
    CudaPlan plan = start(Method::even, "even.cuh", "even_product", "EvenParams",
                          tune("T_threads", shares_all ? 1024 : 256), 64);
    const int lanes = spread_columns(plan, size_ >= 4 ? 2 : 1);
    if (lanes < 8) return std::nullopt;
    const int groups = plan.kernel.threads / lanes;
    const int patch_z = tune("T_z", lattice && lattice->extents[2] >= 8 && groups >= 16 ? 2 : 1);
    const int patch_y = tune("T_y", lattice ? std::clamp(groups / 4 / patch_z, 2, 4) : 1);
    const std::array patch = {groups / patch_y / patch_z, patch_y, patch_z};
    plan.lattice = patch_y > 1 ? *lattice : Lattice{{static_cast<int>(a_.rows), 1, 1}};
    plan.row_tiles = 1;
    for (int axis = 0; axis < 3; ++axis)
      plan.row_tiles *= plan.patches[axis] = ceil_div(plan.lattice.extents[axis], patch[axis]);
    plan.kernel.with(
        {{"patch_y", patch_y}, {"patch_z", patch_z}, {"unroll", tune("T_unroll", sum_size_ > 4 ? 2 : 4)}});
    plan.cycles = gather_cycles(1);
    return plan;
  }

  std::optional<CudaPlan> vector() const {
    if (product_.has_blocks() || !can_mark_faults()) return std::nullopt;
    CudaPlan plan = start(Method::vector, "balanced.cuh", "vector_product", "BalancedParams",
                          tune("T_threads", 128), sum_size_ > 4 ? 80 : 56);
    plan.kernel.with({{"checked", checked_},
                      {"x_along_rows", p_.x.row_stride == 1},
                      {"capacity", plan_tiling(a_, device_).capacity}});
    plan.column_tiles = p_.columns;
    plan.cycles = gather_cycles(1);
    return plan;
  }

  std::optional<CudaPlan> gather() const {
    if (product_.has_blocks() || !can_mark_faults()) return std::nullopt;
    CudaPlan plan = start(Method::gather, "balanced.cuh", "gather_product", "BalancedParams",
                          tune("T_threads", 128), sum_size_ > 4 || size_ < 4 ? 128 : 64);
    spread_columns(plan, 1);
    plan.kernel.with({{"unroll", tune("T_unroll", 4)},
                      {"longest_alone", tune("T_alone", 32)},
                      {"capacity", plan_tiling(a_, device_).capacity}});
    plan.cycles = gather_cycles(1);
    return plan;
  }

  // Completes a kernel that passes x and its results through shared memory. Returns the bytes of the results.
  std::int64_t add_tile_settings(CudaPlan& plan, int rows, int width, int depth, int stages) const {
    const bool out_along_rows = p_.out.row_stride == 1 && p_.out.column_strides[0] != 1;
    const int x_pack = pack_of(p_.x, x_along_rows_, x_along_rows_ ? product_.depth() : p_.extents[0]);
    const int out_pack =
        pack_of(p_.out, out_along_rows, out_along_rows ? product_.rows() | rows : p_.extents[0]);
    plan.kernel.with({{"width", width},
                      {"depth", depth},
                      {"stages", stages},
                      {"x_along_rows", x_along_rows_},
                      {"x_pack", x_pack},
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
    const auto power_dividing = [](std::int64_t value, int most) {
      return static_cast<int>(std::min<std::int64_t>(value & -value, most));
    };
    const int height = tune("T_height", power_dividing(a_.block_rows, 64));
    const int depth = tune("T_depth", power_dividing(a_.block_columns, tensor_cores ? 64 : 16));
    const int warp_height = tune("T_warp_height", std::min(height, tensor_cores ? 32 : 16));
    const int warps_down = height / warp_height;
    const int warp_width = tune("T_warp_width", tensor_cores ? 64 : 2048 / warp_height);
    const int warps_across =
        tune("T_across",
             p_.columns <= warp_width ? 1 : std::max(1, (tensor_cores || height >= 32 ? 4 : 2) / warps_down));
    const int width = warp_width * warps_across;
    const int stages = tune("T_stages", 3);
    CudaPlan plan =
        start(Method::tiles, "tiles.cuh", "tile_product", "ProductParams", 32 * warps_down * warps_across,
              tensor_cores && warp_height * warp_width <= 2048 ? 128
              : tensor_cores                                   ? 255
                                                               : 168);
    plan.kernel.with({{"height", height}, {"warp_height", warp_height}});
    const int stage_bytes =
        tensor_cores ? half_tile_bytes(depth, width) + height * (depth + 8) * 2
                     : 4 * (width * (depth + (x_along_rows_ && depth > 4 ? 4 : 0)) + height * (depth + 4));
    plan.shared_bytes = std::max<std::int64_t>(add_tile_settings(plan, height, width, depth, stages),
                                               8 * width + stages * stage_bytes);
    if (plan.shared_bytes > device_.shared_bytes_per_block) return std::nullopt;

    const double columns = static_cast<double>(plan.column_tiles * width);
    const double loading =
        scalars_ / height * columns * std::max(size_ * depth, x_along_rows_ ? 64 : 0) / depth / 22;
    const double arithmetic = scalars_ * columns / (tensor_cores ? 1024 : 96);
    const auto busy = static_cast<double>(
        std::min<std::int64_t>(plan.row_tiles * plan.column_tiles, device_.multiprocessors));
    plan.cycles = std::max(loading, arithmetic) / busy;
    return plan;
  }

  std::optional<CudaPlan> panel() const {
    if (!can_mark_faults() || a_.entries == 0) return std::nullopt;
    std::optional<CudaPlan> best;
    const int forced = tune("T_warps", 0);
    for (const int warps : {32, 24, 16, 12, 8, 4}) {
      if (warps > 16 && (product_.has_blocks() || sum_size_ != 4)) continue;
      std::optional<CudaPlan> plan = panel(forced > 0 ? forced : warps);
      if (plan && (!best || plan->cycles < best->cycles)) best = std::move(plan);
    }
    return best;
  }

  std::optional<CudaPlan> panel(int warps) const {
    const bool tensor_cores = has_tensor_cores();
    const int strip_rows = tune("T_strip", tensor_cores ? 32 : product_.has_blocks() ? 16 : 8);
    const int height = tensor_cores ? 16 * largest_divisor(a_.block_rows / 16, std::min(2, strip_rows / 16))
                                    : largest_divisor(a_.block_rows, std::min(16, strip_rows));
    const int groups = strip_rows / height;
    const int width = tensor_cores ? tune("T_width", 64) : 32 * 16 / sum_size_;
    const int record_width = tensor_cores ? 16 : 1;
    const int value_bytes = height * record_width * (tensor_cores ? size_ : sum_size_);
    const int record_bytes = round_up(value_bytes + 4, value_bytes >= 16 ? 16 : 8);
    const int stages = tune("T_stages", 2);
    const std::int64_t strips = ceil_div(product_.rows(), groups * height);
    const double records = scalars_ / (height * record_width);

    // The deepest chunk that leaves each warp room for well above its mean number of records.
    const auto tile_bytes = [&](int depth) {
      return tensor_cores ? half_tile_bytes(depth, width) : depth * (512 + (x_along_rows_ ? 16 : 0));
    };
    const int shared = std::min(device_.shared_bytes_per_block,
                                device_.shared_bytes_per_multiprocessor / tune("T_blocks", 1) - 1024);
    const int header_bytes = 8 * width + 128;
    // The records of a block come together.
    const auto spread = [&](double mean) {
      return std::sqrt(mean * static_cast<double>(a_.block_columns / record_width));
    };
    const auto buffer_bytes = [&](int depth) {
      return ((shared - header_bytes) / stages - tile_bytes(depth)) / warps / 16 * 16;
    };
    const auto mean_records = [&](int depth) {
      return records / static_cast<double>(strips * ceil_div(product_.depth(), depth));
    };
    int depth = tensor_cores ? 256 : 128;
    while (depth > 32 && buffer_bytes(depth) <
                             record_bytes * (1.2 * mean_records(depth) + 2 * spread(mean_records(depth)) + 1))
      depth /= 2;
    depth = tune("T_depth", depth);
    const std::int64_t chunks = ceil_div(product_.depth(), depth);
    constexpr double most = 1 << 30;
    if (chunks > 512 || records > most || static_cast<double>(strips * chunks * groups) > most ||
        buffer_bytes(depth) < 32)
      return std::nullopt;

    // The copy engine takes whole lines as they are, and is slow on short ones.
    const bool has_lines = x_along_rows_ ? tensor_cores && pack_of(p_.x, true, product_.depth()) > 1
                                         : (tensor_cores || size_ == sum_size_) &&
                                               pack_of(p_.x, false, p_.extents[0]) > 1 &&
                                               (p_.extents[1] == 1 || p_.extents[0] % width == 0);
    const bool bulk = device_.arch >= 90 && has_lines &&
                      tune("T_bulk", (x_along_rows_ ? depth : width) * size_ >= 256) != 0;
    CudaPlan plan = start(Method::panel, "panel.cuh", "panel_product", "PanelParams", 32 * warps,
                          tune("T_blocks", 1) > 1 ? 65536 / 32 / warps / tune("T_blocks", 1) : 65536);
    plan.kernel.with({{"tensor_cores", tensor_cores},
                      {"bulk", bulk},
                      {"height", height},
                      {"groups", groups},
                      {"record_bytes", record_bytes},
                      {"buffer_bytes", buffer_bytes(depth)},
                      {"unroll", tune("T_unroll", height > 2 || mean_records(depth) < 6 * groups ? 1 : 2)}});
    plan.shared_bytes = shared;
    if (add_tile_settings(plan, warps * groups * height, width, depth, stages) + header_bytes > shared)
      return std::nullopt;
    plan.regrouping = {std::llround(records), record_bytes, static_cast<int>(strips), groups,
                       static_cast<int>(chunks)};

    // A chunk takes as long as its loads, the work on it, or the chain of latencies in its busiest warp.
    const double own = mean_records(depth);
    const double busiest = own + 1.5 * spread(own);
    const double per_record = tensor_cores ? height * 1.25 : std::max(5.5, height * 1.25);
    const double loading = (tile_bytes(depth) + own * warps * record_bytes) / 24;
    const double work =
        std::max((own + (busiest - own) / 3) * warps * per_record, busiest * (80 + 2 * per_record));
    const double per_chunk = 400 + (bulk ? std::max(loading, work) : 0.8 * loading + work);
    const auto waves =
        static_cast<double>(ceil_div(plan.row_tiles * plan.column_tiles, device_.multiprocessors));
    plan.cycles = waves * (static_cast<double>(chunks) * per_chunk + 25 * warps * strip_rows) + 12000;
    // A row far above the mean holds up its whole thread block.
    if (checked_) plan.cycles += static_cast<double>(product_.index.inspection->longest_row) * 40;
    return plan;
  }

  const Product& product_;
  const ProductParams& p_;
  const Pattern& a_;
  const cuda::DeviceInfo& device_;
  const int size_ = item_size(product_.dtype);
  const int sum_size_ = item_size(accumulator_type(product_.dtype));
  const int widest_ = std::min(16 / size_, 8);
  const bool checked_ = product_.index.inspection != nullptr;
  const bool x_along_columns_ = p_.x.column_strides[0] == 1;
  const bool x_along_rows_ = p_.x.row_stride == 1 && !x_along_columns_;
  const double scalars_ = static_cast<double>(a_.entries * a_.block_rows * a_.block_columns);
  const double mean_row_ = static_cast<double>(a_.entries) / static_cast<double>(a_.rows);
};

}  // namespace

CudaPlan plan_product(const Product& product, const cuda::DeviceInfo& device) {
  return Planner(product, device).choose();
}

void prefer_method(std::string_view name) {
  tuning = name.find(' ') != name.npos ? name : "";
  if (!tuning.empty()) {
    tuned_method = std::ranges::find(method_names, name.substr(0, name.find(' '))) - method_names.begin();
    return;
  }
  const auto* found = std::ranges::find(method_names, name);
  if (found == method_names.end() && !name.empty())
    fail<ValueError>("sparse: there is no kernel named '", name, "'");
  preferred_method = name.empty() ? -1 : static_cast<int>(found - method_names.begin());
}

std::string_view name_of(Method method) { return method_names[static_cast<std::size_t>(method)]; }

}  // namespace tolva::detail::sparse
