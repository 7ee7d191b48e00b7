// Runs loops on a GPU. Nothing here waits for the device.
#pragma once

#include <cstddef>

#include "cuda/device.hpp"
#include "kernel/pass.hpp"

namespace tolva::detail::kernel {

void run_on_cuda(const Program& program, const Pass& pass, cuda::Stream stream);

void sum_on_cuda(const SumStage& stage, bool in_double, const std::byte* source, std::byte* target,
                 cuda::Stream stream);

}  // namespace tolva::detail::kernel
