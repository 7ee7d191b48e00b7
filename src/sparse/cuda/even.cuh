// The product of a checked CSR matrix whose rows are of even length with many columns. The rows of a thread
// block are neighbours, in every direction if the matrix is a stencil, so most of their reads of x hit in L1.
#pragma once

#include "sparse/cuda/lanes.cuh"

namespace tolva::detail::sparse {

/// A group of lanes takes a row. They load an entry each and pass them round, since a load that gave all of
/// them one entry would cost as much as a load of x.
template <class C>
TOLVA_DEVICE void even_product(const EvenParams& params) {
  using Lane = LaneColumns<C>;
  constexpr int lanes = C::column_lanes;
  constexpr int patch[3] = {C::threads / lanes / C::patch_y / C::patch_z, C::patch_y, C::patch_z};
  const ProductParams& p = params.product;

  uint32 block = blockIdx.x;
  int group = threadIdx.x / lanes;
  int64 row = 0;
  int64 stride = 1;
  bool exists = true;
#pragma unroll
  for (int axis = 0; axis < (C::patch_y > 1 ? 3 : 1); ++axis) {
    const int coordinate = block % params.patches[axis] * patch[axis] + group % patch[axis];
    exists = exists && coordinate < params.lattice.extents[axis];
    row += coordinate * stride;
    stride *= params.lattice.extents[axis];
    block /= params.patches[axis];
    group /= patch[axis];
  }
  exists = exists && row < p.a.rows;
  const Lane lane(p, block);
  const int begin = exists ? item<int>(p.a.indptr, row) : 0;
  const int length = exists ? item<int>(p.a.indptr, row + 1) - begin : 0;

  // Past its end a row loads its last entry again, and an empty one the first of the matrix.
  const auto position = [&](int first) {
    return length == 0 ? 0 : begin + smaller<int>(first + threadIdx.x % lanes, length - 1);
  };
  int next_index = item<int>(p.a.indices, position(0));
  auto next_value = item<typename C::Value>(p.values, position(0));
  typename Lane::Sums sums = {};
  for (int first = 0; __any_sync(full_warp, first < length); first += lanes) {
    const int index = next_index;
    const auto value = convert<Sum<C>>(next_value);
    if (first + lanes < length) {
      next_index = item<int>(p.a.indices, position(first + lanes));
      next_value = item<typename C::Value>(p.values, position(first + lanes));
    }
#pragma unroll
    for (int part = 0; part < lanes; part += C::unroll) {
      if (part > 0 && !__any_sync(full_warp, first + part < length)) break;
      typename Lane::Loaded loaded[C::unroll];
#pragma unroll
      for (int u = 0; u < C::unroll; ++u) lane.load(shuffle(index, part + u, lanes), loaded[u]);
#pragma unroll
      for (int u = 0; u < C::unroll; ++u) {
        const auto factor = shuffle(value, part + u, lanes);
        if (first + part + u < length) Lane::add(factor, loaded[u], sums);
      }
    }
  }
  if (exists) lane.store(row, sums, false);
}

}  // namespace tolva::detail::sparse
