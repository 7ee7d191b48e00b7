// Prints the median seconds of each EQUATION EXTENT through the C++ API and through the C API.
#include <tolva.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <tolva/einsum.hpp>

namespace {

template <class Call>
double median_seconds(const Call& call) {
  std::vector<double> times;
  for (double total = 0; total < 0.4 || times.size() < 5; total += times.back()) {
    const auto start = std::chrono::steady_clock::now();
    call();
    times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main(int count, char** words) {
  std::mt19937 random;
  for (int word = 1; word + 1 < count; word += 2) {
    const char* equation = words[word];
    const int extent = std::stoi(words[word + 1]);
    const tolva::Equation parsed(equation);
    std::vector<double> memory[3];
    tolva::TensorView views[3];
    tolva_tensor tensors[3];
    for (int i = 0; i < 3; ++i) {
      const int rank = static_cast<int>((i < 2 ? parsed.inputs[i] : *parsed.output).size());
      memory[i].resize(std::lround(std::pow(extent, rank)));
      std::ranges::generate(memory[i], [&] { return random() * 0x1p-32; });
      views[i] = tolva::view(memory[i].data(), tolva::Dims(rank, extent));
      tensors[i] = {memory[i].data(), TOLVA_FLOAT64, rank, views[i].shape.data()};
    }
    std::printf("C++ %s %.9f\n", equation,
                median_seconds([&] { tolva::einsum(equation, std::span(views, 2), views[2]); }));
    std::printf(
        "C %s %.9f\n", equation, median_seconds([&] {
          if (tolva_einsum(equation, 2, tensors, &tensors[2], nullptr, nullptr, nullptr, nullptr) != 0)
            throw std::runtime_error(tolva_last_error());
        }));
  }
}
