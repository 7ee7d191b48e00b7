// Weak definitions that let the library link until the back ends and the other families define these.
#include "core/message.hpp"
#include "core/numeric.hpp"
#include "einsum/step.hpp"
#include "kernel/epilogue.hpp"

#define WEAK [[gnu::weak]]
#pragma GCC diagnostic ignored "-Wunused-parameter"

namespace tolva::detail::einsum {
namespace {

template <class A>
A load(const void* base, std::int64_t at, DType type, bool conj) {
  A value = visit_dtype(type, [&]<class T>() { return convert<A>(static_cast<const T*>(base)[at]); });
  if constexpr (is_complex_v<A>) return conj ? std::conj(value) : value;
  return value;
}

void each(std::span<const Mode> modes, Mode at, const std::function<void(const Mode&)>& body) {
  if (modes.empty()) return body(at);
  for (std::int64_t i = 0; i < modes[0].extent; ++i) {
    each(modes.subspan(1), at, body);
    at.a += modes[0].a, at.b += modes[0].b, at.out += modes[0].out;
    for (int e = 0; e < max_extras; ++e) at.extra[e] += modes[0].extra[e];
  }
}

struct Loops : StepPlan {
  Step s;
  template <class A>
  void go(const StepArguments& x) const {
    each(s.free, {}, [&](const Mode& free) {
      A sum{};
      each(s.summed, free, [&](const Mode& m) {
        A term = load<A>(x.a, m.a, s.input, s.conj_a);
        if (s.inputs == 2) term *= load<A>(x.b, m.b, s.input, s.conj_b);
        for (std::size_t e = 0; e < s.extras.size(); ++e)
          term *= load<A>(x.extra[e], m.extra[e], s.input, s.extras[e].conj);
        sum += term;
      });
      if (!x.alpha.is_one()) sum *= scalar_as<A>(x.alpha);
      if (s.reads_out) sum += scalar_as<A>(x.beta) * load<A>(x.out, free.out, s.output, false);
      visit_dtype(s.output, [&]<class T>() { static_cast<T*>(x.out)[free.out] = convert<T>(sum); });
    });
  }
  void run(const StepArguments& x) const override {
    if (is_complex(s.output)) return go<std::complex<double>>(x);
    is_integer(s.output) ? go<std::uint64_t>(x) : go<double>(x);
  }
  std::size_t workspace_bytes() const override { return 0; }
  std::string describe() const override { return "plain loops"; }
};

}  // namespace

WEAK std::vector<StepPlanPtr> plan_cpu_step(const Step& step, int, int) {
  if (step.epilogue) return {};
  auto plan = std::make_shared<Loops>();
  plan->s = step;
  return {plan};
}

}  // namespace tolva::detail::einsum

namespace tolva::detail::kernel {
WEAK void EpilogueProgram::run(const TensorView&, const TensorView&, std::span<const TensorView>,
                               std::span<const double>, const Context&) const {
  fail<RuntimeError>("not built");
}
WEAK void check_epilogue(std::string_view, const Epilogue&, std::span<const std::int64_t>, DType, Device) {}
}  // namespace tolva::detail::kernel

namespace tolva::sparse {
WEAK Shape Matrix::shape() const { return {}; }
WEAK std::int64_t Matrix::nnz() const { return 0; }
WEAK Arrays Matrix::arrays() const { return {}; }
WEAK Matrix Matrix::transposed() const { return *this; }
WEAK void contract(const Matrix&, const TensorView&, const TensorView&, const Options&, const Context&) {
  detail::fail<RuntimeError>("not built");
}
WEAK std::size_t workspace_bytes(const Matrix&, const TensorView&, const TensorView&, const Options&,
                                 const Context&) {
  return 0;
}
}  // namespace tolva::sparse
