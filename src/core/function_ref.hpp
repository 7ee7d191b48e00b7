#pragma once

#include <type_traits>
#include <utility>

namespace tolva::detail {

template <class Signature>
class FunctionRef;

/// A callable that is borrowed for the length of a call, so passing it allocates nothing.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
    requires std::is_invocable_r_v<Result, const Callable&, Arguments...>
  FunctionRef(const Callable& callable)
      : object_(&callable), call_([](const void* object, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(object))(std::forward<Arguments>(arguments)...);
        }) {}

  Result operator()(Arguments... arguments) const {
    return call_(object_, std::forward<Arguments>(arguments)...);
  }

 private:
  const void* object_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace tolva::detail
