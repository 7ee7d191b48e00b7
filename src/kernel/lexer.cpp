#include "kernel/lexer.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "core/message.hpp"

namespace tolva::detail::kernel {
namespace {

constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
/// Source copied from a web page has these, and they look like any other space.
constexpr std::string_view no_break_space = "\xc2\xa0";
constexpr std::size_t excerpt_reach = 60;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_word(char c) { return is_letter(c) || is_digit(c); }
bool is_continuation(char c) { return (static_cast<unsigned char>(c) & 0xc0U) == 0x80U; }

/// The bytes of the UTF-8 character that `text` starts with, or 0 if it starts with none.
std::size_t character_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const std::size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  if (!std::ranges::all_of(text.substr(1, length - 1), is_continuation)) return 0;
  const auto second = static_cast<unsigned char>(text[1]);
  const bool overlong = (lead == 0xe0 && second < 0xa0) || (lead == 0xf0 && second < 0x90);
  const bool unassigned = (lead == 0xed && second >= 0xa0) || (lead == 0xf4 && second >= 0x90);
  return overlong || unassigned ? 0 : length;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    if (length == 0 || (length == 1 && (text[0] < ' ' || text[0] == 0x7f))) {
      result += text[0] == '\t' ? ' ' : '?';
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

}  // namespace

bool is_identifier(std::string_view text) {
  return !text.empty() && is_letter(text[0]) && std::ranges::all_of(text, is_word);
}

std::string quote(std::string_view text) {
  return "'" + printable(text.substr(0, excerpt_reach)) + (text.size() > excerpt_reach ? "...'" : "'");
}

Lexer::Lexer(std::string_view operation, std::string_view source) : operation_(operation), source_(source) {
  if (source_.starts_with(byte_order_mark)) source_.remove_prefix(byte_order_mark.size());
  next_ = scan();
}

Token Lexer::take() { return std::exchange(next_, scan()); }

bool Lexer::accept(std::string_view text) {
  if (next_.text != text) return false;
  take();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) expected(quote(text));
}

void Lexer::expected(std::string_view what) const {
  const std::string found = next_.kind == Token::Kind::end ? "the end of the source" : quote(next_.text);
  refuse(next_.text, concat("expected ", what, " but found ", found));
}

void Lexer::refuse(std::string_view place, std::string_view reason) const {
  const auto offset = static_cast<std::size_t>(place.data() - source_.data());
  std::size_t line = 1;
  std::size_t start = 0;
  for (std::size_t at = 0; at < offset; ++at) {
    if (source_[at] == '\n' || (source_[at] == '\r' && !source_.substr(at).starts_with("\r\n"))) {
      ++line;
      start = at + 1;
    }
  }
  const std::string_view before = source_.substr(start, offset - start);
  const std::string lead = printable(before.substr(before.size() - std::min(before.size(), excerpt_reach)));
  const std::string_view rest = source_.substr(offset, excerpt_reach);
  fail<ValueError>(operation_, ": line ", line, ", column ", count_characters(before) + 1, ": ", reason,
                   "\n    ", lead, printable(rest.substr(0, rest.find_first_of("\r\n"))), "\n    ",
                   std::string(count_characters(lead), ' '), "^");
}

void Lexer::skip_space_and_comments() {
  while (true) {
    position_ = std::min(source_.size(), source_.find_first_not_of(" \t\r\n\f\v", position_));
    const std::string_view rest = source_.substr(position_);
    if (rest.starts_with(no_break_space)) {
      position_ += no_break_space.size();
    } else if (rest.starts_with("//")) {
      position_ += std::min(rest.size(), rest.find_first_of("\r\n"));
    } else if (rest.starts_with("/*")) {
      const std::size_t close = rest.find("*/", 2);
      if (close == std::string_view::npos) refuse(rest, "the comment that '/*' opens is never closed");
      position_ += close + 2;
    } else {
      return;
    }
  }
}

Token Lexer::scan() {
  const std::size_t last_end = position_;
  skip_space_and_comments();
  const std::string_view rest = source_.substr(position_);
  // An error at the end points just behind the last token, not at the blank lines after it.
  if (rest.empty()) return {Token::Kind::end, source_.substr(last_end, 0)};
  if (is_digit(rest[0]) || (rest.size() > 1 && rest[0] == '.' && is_digit(rest[1]))) return scan_number();

  Token token{Token::Kind::symbol, rest.substr(0, 2)};
  constexpr std::array<std::string_view, 10> pairs = {
      "+=", "-=", "*=", "/=", "<=", ">=", "==", "!=", "&&", "||"};
  if (is_letter(rest[0])) {
    token = {Token::Kind::name, rest.substr(0, std::ranges::find_if_not(rest, is_word) - rest.begin())};
  } else if (token.text == "++" || token.text == "--" || token.text == "**") {
    refuse(rest, concat("the language has no operator ", quote(token.text)));
  } else if (std::ranges::find(pairs, token.text) == pairs.end()) {
    token.text = rest.substr(0, std::max<std::size_t>(character_length(rest), 1));
    if (std::string_view("+-*/<>=!?:;,(){}").find(rest[0]) == std::string_view::npos) {
      refuse(rest, concat("the language has no symbol ", quote(token.text)));
    }
  }
  position_ += token.text.size();
  return token;
}

Token Lexer::scan_number() {
  const std::string_view rest = source_.substr(position_);
  std::size_t length = 1;
  const auto is_exponent_sign = [&] {
    return (rest[length] == '+' || rest[length] == '-') &&
           (rest[length - 1] == 'e' || rest[length - 1] == 'E');
  };
  while (length < rest.size() && (is_word(rest[length]) || rest[length] == '.' || is_exponent_sign()))
    ++length;
  Token token{Token::Kind::number, rest.substr(0, length)};
  position_ += length;

  std::string_view digits = token.text;
  if (digits.ends_with('f') || digits.ends_with('F')) digits.remove_suffix(1);
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), token.value);
  if (end != digits.data() + digits.size())
    refuse(rest, concat(quote(token.text), " is not a decimal number"));
  if (error != std::errc()) refuse(rest, concat(quote(token.text), " is beyond the range of float64"));
  if (digits.size() > 1 && digits[0] == '0' && std::ranges::all_of(digits, is_digit)) {
    refuse(rest, concat(quote(token.text), " would be octal in C; write it without the leading 0"));
  }
  return token;
}

}  // namespace tolva::detail::kernel
