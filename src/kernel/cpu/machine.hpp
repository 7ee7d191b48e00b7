// One thread's interpreter, which runs all steps of one tile after another.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/cancel.hpp"
#include "cpu/memory.hpp"
#include "kernel/cpu/interpreter.hpp"
#include "kernel/cpu/routines.hpp"
#include "kernel/cpu/sweeps.hpp"

namespace tolva::detail::kernel {

inline constexpr int cache_line = 64;
inline constexpr int min_tile_blocks = 4;
inline constexpr int tiles_of_a_step = 16;
/// In instructions times elements: some tens of microseconds.
inline constexpr std::int64_t task_work = std::int64_t{1} << 19;
/// In instructions and ports times blocks: some tens of milliseconds even if every element misses the cache.
inline constexpr std::int64_t work_between_polls = 16384;

static_assert(block_bytes / sizeof(double) % max_fold == 0, "a fold must not straddle two tiles");

inline const Routines& active_routines(bool in_double) { return TOLVA_DISPATCH(routines)(in_double); }

inline std::size_t scratch_bytes(const Bytecode& code, int tile_blocks) {
  return (code.blocks + static_cast<std::size_t>(code.tiles) * tile_blocks) * block_bytes;
}

/// One step wants the first-level cache. Several want longer rows, since each is a jump in memory, but no
/// longer than lets that cache hold the tiles that a typical step touches.
inline int best_tile_blocks(const Bytecode& code, const Pass& pass) {
  const std::size_t room = pass.steps > 1 ? cpu::cache_sizes().level2 / 4 : cpu::cache_sizes().level1 * 3 / 4;
  const int fitting = static_cast<int>(room / block_bytes) / std::max(code.tiles, 1);
  const int in_level1 = static_cast<int>(cpu::cache_sizes().level1 / block_bytes) / tiles_of_a_step;
  return std::clamp(fitting, min_tile_blocks, std::max(8, pass.steps > 1 ? in_level1 : 0));
}

/// Scratch memory: the uniform blocks, then the tiles.
struct Scratch {
  const Bytecode& code;
  std::byte* memory;
  int tile_blocks;

  std::byte* home(Id id, std::int64_t age = 0) const {
    const Bytecode::Register& entry = code.registers[id];
    return memory +
           (entry.uniform ? entry.slot : code.blocks + (entry.slot + age) * tile_blocks) * block_bytes;
  }

  /// Points every register at its home and fills in the constants.
  void prepare(std::byte** registers, const Routines& simd) const {
    for (Id id = 0; id < std::ssize(code.registers); ++id) {
      if (code.registers[id].slot >= 0) registers[id] = home(id);
    }
    for (const auto& [out, value] : code.constants) simd.fill_block(registers[out], value);
  }
};

/// A tensor operand, with the part of it that the present tile covers.
class Channel {
 public:
  Channel(Id id, std::byte* data, const Operand& operand, const Dims& extents, DType compute_type,
          bool is_narrow)
      : id(id),
        is_narrow(is_narrow),
        data_(data),
        operand_(operand),
        extents_(extents),
        is_native_(operand.dtype == compute_type && operand.strides.back() == 1) {}

  void move_to(std::int64_t begin, std::int64_t count, bool whole_blocks) {
    const std::int64_t inner = extents_.back();
    runs_.clear();
    std::int64_t column = extents_.size() == 1 ? begin : begin % inner;
    for (std::int64_t row = extents_.size() == 1 ? 0 : begin / inner; count > 0; ++row, column = 0) {
      runs_.push_back({row_offset(row) + column * operand_.strides.back(), std::min(count, inner - column)});
      count -= runs_.back().count;
    }
    is_direct_ = is_native_ && whole_blocks && runs_.size() == 1;
  }

  /// Whether instructions can use the tensor's own memory.
  bool is_direct() const { return is_direct_; }
  std::byte* base(std::int64_t time) const { return address(time * operand_.time_stride); }
  std::byte* first(std::int64_t time) const { return address(time * operand_.time_stride + runs_[0].offset); }
  Footprint footprint() const { return {operand_.dtype, operand_.strides.back(), runs_}; }

  /// The memory of the tile, or of the one after it, as far as that is in one piece.
  std::span<const std::byte> row(std::int64_t time, bool next_tile) const {
    const std::size_t bytes = operand_.strides.back() == 1 ? runs_[0].count * item_size(operand_.dtype) : 0;
    return {first(time) + (next_tile ? bytes : 0), bytes};
  }

  Id id;
  bool is_narrow;  ///< Its elements are the rows of the pass.

 private:
  std::byte* address(std::int64_t offset) const { return data_ + offset * item_size(operand_.dtype); }

  std::int64_t row_offset(std::int64_t row) const {
    if (extents_.size() == 1) return 0;
    std::int64_t offset = 0;
    for (std::size_t mode = extents_.size() - 2; mode > 0; row /= extents_[mode--]) {
      offset += row % extents_[mode] * operand_.strides[mode];
    }
    return offset + row * operand_.strides[0];
  }

  std::byte* data_;
  const Operand& operand_;
  const Dims& extents_;
  std::vector<Run> runs_;
  bool is_native_;
  bool is_direct_ = false;
};

/// Some whole rows, or a piece of one.
struct RowTile {
  std::int64_t index;  ///< Among the tiles of the pass, or the pieces of the row.
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
};

class Machine {
 public:
  Machine(const CpuPass& planned, Addresses addresses, Scratch scratch, const Sweeps* sweeps = nullptr)
      : code_(scratch.code),
        sweeps_(sweeps),
        pass_(planned.pass),
        simd_(active_routines(pass_.in_double)),
        scratch_(scratch),
        backward_(planned.program->schedule.loop.backward),
        counts_down_(planned.program->schedule.loop.counts_down),
        has_rows_(planned.program->schedule.loop.has_rows()),
        step_work_(std::ssize(code_.step) + std::ssize(code_.replay) + std::ssize(code_.ports)),
        registers_(code_.registers.size()) {
    scratch_.prepare(registers_.data(), simd_);
    for (std::size_t index = 0; index < code_.ports.size(); ++index) {
      const auto [role, id] = code_.ports[index];
      const Operand& operand = pass_.operands[index];
      if (id == no_node) continue;
      if (role == Role::scalar) {
        simd_.fill_block(registers_[id], number_at(addresses[index]));
      } else if (operand.folded) {
        folds_.emplace_back(id, addresses[index]);
      } else if (operand.grouped) {
        groups_.push_back({id, addresses[index], operand.time_stride});
      } else {
        channels(role).emplace_back(id, addresses[index], operand, planned.extents[index],
                                    pass_.compute_type(), planned.program->schedule.loop.is_narrow(index));
      }
    }
    simd_.execute(code_.once, registers_.data(), 1, nullptr);
  }

  void run_rows(const RowTile& tile) {
    tile_ = tile;
    for (std::vector<Channel>& list : channels_) {
      for (Channel& channel : list) {
        if (channel.is_narrow) channel.move_to(tile.first_row, tile.rows, false);
      }
    }
    run_tile(tile.first_row * pass_.extents.back() + tile.first_column, tile.rows * tile.columns);
  }

  void run_tile(std::int64_t begin, std::int64_t count) {
    blocks_ = blocks_for(count);
    for (std::vector<Channel>& list : channels_) {
      for (Channel& channel : list) {
        if (!channel.is_narrow) channel.move_to(begin, count, count * simd_.item_bytes % block_bytes == 0);
      }
    }
    for (const Channel& channel : channels(Role::fixed)) read(channel, 0);
    execute(code_.per_tile);
    poll(std::ssize(code_.per_tile) + std::ssize(code_.ports));
    if (backward_) {
      for (std::int64_t chunk = ceil_div(pass_.steps, checkpoint_interval); chunk-- > 0;) run_backward(chunk);
    } else {
      run_forward();
    }
    for (const Channel& channel : channels(Role::last)) {
      std::byte* const carry = registers_[channel.id];
      if (channel.is_narrow) simd_.across(Opcode::row_first, carry, carry, tile_.rows, tile_.columns);
      write(channel, 0);
    }
    for (const auto& [id, sums] : folds_) {
      simd_.fold(registers_[id], static_cast<int>(count), pass_.fold,
                 sums + begin / pass_.fold * simd_.item_bytes);
    }
  }

 private:
  /// A store that receives the sum of the tile's rows.
  struct Group {
    Id id;
    std::byte* sums;
    std::int64_t time_stride;
  };

  std::vector<Channel>& channels(Role role) { return channels_[static_cast<int>(role)]; }
  int blocks_for(std::int64_t count) const {
    return static_cast<int>(ceil_div(count * simd_.item_bytes, block_bytes));
  }

  void perform(std::span<const Instruction> instructions) {
    if (!has_rows_) return simd_.execute(instructions, registers_.data(), blocks_, nullptr);
    perform_on_rows(instructions);
  }

  /// Out of line, like store_groups(), so that it costs other loops nothing.
  [[gnu::noinline]] void perform_on_rows(std::span<const Instruction> instructions) {
    for (const Instruction& instruction : instructions) {
      if (is_row_operation(instruction.op)) {
        perform_across(instruction);
      } else {
        simd_.execute({&instruction, 1}, registers_.data(),
                      code_.registers[instruction.out].narrow ? blocks_for(tile_.rows) : blocks_, nullptr);
      }
    }
  }

  void perform_across(Instruction instruction) {
    const auto [op, uniform, out, in] = instruction;
    if (uniform != 0) {
      const Instruction copy{Opcode::copy, uniform, out, in};
      simd_.execute({&copy, 1}, registers_.data(), blocks_, nullptr);
      instruction.in[0] = out;
    }
    if (sweeps_ != nullptr && is_reduction(op))
      return sweeps_->reduce(instruction, registers_.data(), tile_.first_row, tile_.index, tile_.columns);
    simd_.across(op, registers_[instruction.in[0]], registers_[out], tile_.rows, tile_.columns);
    if (op == Opcode::is_first_column && tile_.first_column > 0)
      std::memset(registers_[out], 0, simd_.item_bytes);
  }

  /// Fetches the expected rows a few lines at a time, so that memory works while the instructions do.
  void execute(std::span<const Instruction> instructions) {
    if (expected_.empty()) return perform(instructions);
    const std::size_t share =
        round_up(ceil_div(std::size_t{block_bytes} * blocks_, std::max<std::size_t>(instructions.size(), 1)),
                 cache_line);
    for (std::size_t index = 0; index < instructions.size(); ++index) {
      for (const std::span<const std::byte> row : expected_) {
        const std::size_t end = std::min(row.size(), (index + 1) * share);
        for (std::size_t at = index * share; at < end; at += cache_line) __builtin_prefetch(&row[at], 0, 2);
      }
      perform(instructions.subspan(index, 1));
    }
    expected_.clear();
  }

  /// Notes what the replay or the step at `time` will touch.
  void expect(bool replay, std::int64_t time, bool next_tile) {
    if (blocks_ < min_tile_blocks) return;
    for (const Channel& channel : channels(Role::stream)) {
      const Bytecode::Register& entry = code_.registers[channel.id];
      if (replay ? entry.read_in_replay : entry.read_in_step)
        expected_.push_back(channel.row(time, next_tile));
    }
    if (replay) return;
    for (const Channel& channel : channels(Role::store)) expected_.push_back(channel.row(time, next_tile));
  }

  void load(const Channel& channel, std::int64_t time, std::byte* tile) {
    simd_.load(registers_[channel.id] = tile, channel.base(time), channel.footprint());
  }

  void read(const Channel& channel, std::int64_t time) {
    if (!channel.is_direct()) return load(channel, time, scratch_.home(channel.id));
    registers_[channel.id] = channel.first(time);
  }

  void write(const Channel& channel, std::int64_t time) {
    simd_.store(registers_[channel.id], channel.base(time), channel.footprint());
  }

  void poll(std::int64_t work) {
    unpolled_work_ += work * blocks_;
    if (unpolled_work_ < work_between_polls) return;
    unpolled_work_ = 0;
    stop_if_cancelled();
  }

  void set_clock(std::int64_t time) {
    if (code_.clock == no_node) return;
    simd_.fill_block(registers_[code_.clock],
                     static_cast<double>(counts_down_ ? pass_.steps - 1 - time : time));
  }

  [[gnu::noinline]] void store_groups(std::int64_t time) {
    for (const auto [id, sums, time_stride] : groups_) {
      const std::int64_t offset = time * time_stride + tile_.index * tile_.columns;
      simd_.sum({1, tile_.rows * tile_.columns, tile_.columns}, registers_[id],
                sums + offset * simd_.item_bytes, 0, tile_.columns);
    }
  }

  void step(std::int64_t time) {
    poll(step_work_);
    set_clock(time);
    for (const Channel& channel : channels(Role::stream)) {
      if (code_.registers[channel.id].read_in_step) read(channel, time);
    }
    for (const Channel& channel : channels(Role::store)) {
      registers_[channel.id] = channel.is_direct() ? channel.first(time) : scratch_.home(channel.id);
    }
    execute(code_.step);
    for (const Channel& channel : channels(Role::store)) {
      if (!channel.is_direct() && (!channel.is_narrow || tile_.first_column == 0)) write(channel, time);
    }
    if (!groups_.empty()) store_groups(time);
    for (const auto [present, next] : code_.carries) std::swap(registers_[present], registers_[next]);
  }

  void run_forward() {
    for (std::int64_t time = 0; time < pass_.steps; ++time) {
      if (time > 0 && time % checkpoint_interval == 0) {
        for (const Channel& channel : channels(Role::checkpoint))
          write(channel, time / checkpoint_interval - 1);
      }
      expect(false, time + 1 < pass_.steps ? time + 1 : 0, time + 1 == pass_.steps);
      step(time);
    }
  }

  /// Points the registers that have a history at what they held `age` steps after the checkpoint.
  void recall(int age) {
    for (const Id id : code_.histories) registers_[id] = scratch_.home(id, age);
    for (const auto [present, next] : code_.replayed) registers_[next] = scratch_.home(present, age + 1);
  }

  void run_backward(std::int64_t chunk) {
    const std::int64_t start = chunk * checkpoint_interval;
    const int length = static_cast<int>(std::min<std::int64_t>(checkpoint_interval, pass_.steps - start));
    recall(0);
    if (chunk == 0) {
      execute(code_.restart);
    } else {
      for (const Channel& channel : channels(Role::restore)) load(channel, chunk - 1, registers_[channel.id]);
    }
    for (int age = 0; age < length; ++age) {
      recall(age);
      set_clock(start + age);
      for (const Channel& channel : channels(Role::stream)) {
        if (code_.registers[channel.id].read_in_replay) read(channel, start + age);
      }
      expect(age + 1 < length, start + std::min(age + 1, length - 1), false);
      execute(code_.replay);
    }
    for (int age = length; age-- > 0;) {
      if (age > 0) expect(false, start + age - 1, false);
      if (age == 0)
        expect(true,
               chunk > 0 ? start - checkpoint_interval
                         : (pass_.steps - 1) / checkpoint_interval * checkpoint_interval,
               chunk == 0);
      recall(age);
      step(start + age);
    }
    if (!code_.add_up.empty()) simd_.execute(code_.add_up, registers_.data(), blocks_, nullptr);
  }

  const Bytecode& code_;
  const Sweeps* sweeps_;
  const Pass& pass_;
  const Routines& simd_;
  Scratch scratch_;
  bool backward_;
  bool counts_down_;
  bool has_rows_;
  std::int64_t step_work_;
  std::int64_t unpolled_work_ = 0;
  std::vector<std::byte*> registers_;
  std::array<std::vector<Channel>, static_cast<int>(Role::last) + 1> channels_;
  std::vector<std::pair<Id, std::byte*>> folds_;
  std::vector<std::span<const std::byte>> expected_;
  std::vector<Group> groups_;
  int blocks_ = 0;
  RowTile tile_{};
};

/// The elements of a task that is worth its cost.
inline std::int64_t least_task(const Bytecode& code, const Pass& pass) {
  return ceil_div(task_work,
                  std::max<std::int64_t>(pass.steps, 1) * (std::ssize(code.step) + std::ssize(code.ports)));
}

}  // namespace tolva::detail::kernel
