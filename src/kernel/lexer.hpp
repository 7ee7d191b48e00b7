// Splits kernel source into tokens, and words the errors that point into it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace tolva::detail::kernel {

struct Token {
  enum class Kind : std::uint8_t { name, number, symbol, end };

  Kind kind = Kind::end;
  std::string_view text;
  double value = 0;
};

class Lexer {
 public:
  Lexer(std::string_view operation, std::string_view source);

  const Token& peek() const { return next_; }
  Token take();
  /// Takes the next token if it has this text.
  bool accept(std::string_view text);
  void expect(std::string_view text);

  /// Throws a ValueError with the line and column of `place`, a part of the source, and a quote of that line.
  [[noreturn]] void refuse(std::string_view place, std::string_view reason) const;
  /// Refuses the next token.
  [[noreturn]] void expected(std::string_view what) const;

 private:
  Token scan();
  Token scan_number();
  void skip_space_and_comments();

  std::string_view operation_;
  std::string_view source_;
  std::size_t position_ = 0;
  Token next_;
};

bool is_identifier(std::string_view text);

/// The text in quotes, cut short, and safe to print whatever bytes it holds.
std::string quote(std::string_view text);

}  // namespace tolva::detail::kernel
