// What both ways of summing a target need.
#pragma once

#include "blocks/gpu/tables.cuh"
#include "gpu/device/prelude.cuh"

namespace tolva::detail::blocks::on_gpu {

using namespace tolva::device;

TOLVA_DEVICE int64 offset_at(const Params& params, const Walk& walk, uint64 position) {
  int64 offset = 0;
#pragma unroll 1
  for (int index = 0; index < walk.levels; ++index) {
    const Level level = params.levels[walk.first_level + index];
    const bool is_short = (position | level.extent) >> 32 == 0;
    const uint64 outer = is_short ? uint32(position) / uint32(level.extent) : position / level.extent;
    offset += int64(position - outer * level.extent) * level.stride;
    position = outer;
  }
  return offset + int64(position) * walk.stride;
}

template <class T>
TOLVA_DEVICE T conjugate_if(bool wanted, T value) {
  return wanted ? conjugate(value) : value;
}

template <class T>
TOLVA_DEVICE T* start_of(const Params& params, const TargetEntry& target) {
  return static_cast<T*>(target.is_partial ? params.partials : params.result) + target.offset;
}

}  // namespace tolva::detail::blocks::on_gpu
