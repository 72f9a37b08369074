package safetensors

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"math"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// shortEscapes maps the letter after a backslash to the byte it stands for.
var shortEscapes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// scanner reads JSON without allocating. encoding/json is several times slower
// on a large header, and lets repeated keys and lone surrogates through.
//
// The first error sticks and moves the scanner to the end, so that callers need
// only check once.
type scanner struct {
	text    []byte
	at      int
	err     error
	skipped int // values
	// scratch holds the start of the last string that had escapes, which is enough
	// to check a header. In the last pass such strings overwrite their text instead.
	scratch  [maxQuoted + 1 + utf8.UTFMax]byte
	lastPass bool
}

func (s *scanner) fail(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf(format, args...)
	}
	s.at = len(s.text)
}

func (s *scanner) unexpected(need string) {
	found := "the end"
	if s.at < len(s.text) {
		found = quote(s.text[s.at:min(s.at+12, len(s.text))])
	}
	s.fail("bad JSON at byte %d of the header: found %s, need %s", s.at, found, need)
}

// peek skips white space and returns the next byte, or 0 at the end.
func (s *scanner) peek() byte {
	for i, c := range s.text[s.at:] {
		if c > ' ' || c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			s.at += i
			return c
		}
	}
	s.at = len(s.text)
	return 0
}

func (s *scanner) accept(c byte) bool {
	if s.peek() != c {
		return false
	}
	s.at++
	return true
}

func (s *scanner) expect(c byte) {
	if !s.accept(c) {
		s.unexpected(strconv.QuoteRune(rune(c)))
	}
}

func (s *scanner) acceptWord(word string) bool {
	if s.peek() != word[0] || !bytes.HasPrefix(s.text[s.at:], []byte(word)) {
		return false
	}
	s.at += len(word)
	return true
}

// open starts an object or an array, and reports whether it has a member.
func (s *scanner) open(opening, closing byte) bool {
	s.expect(opening)
	return !s.accept(closing) && s.err == nil
}

// more ends a member, and reports whether another follows.
func (s *scanner) more(closing byte) bool {
	if s.accept(',') {
		return true
	}
	s.expect(closing)
	return false
}

func (s *scanner) key() []byte {
	key := s.string()
	s.expect(':')
	return key
}

// string returns the next string. It is valid until the next call.
func (s *scanner) string() []byte {
	if !s.accept('"') {
		s.unexpected("a string")
		return nil
	}
	text, escaped := s.text[s.at:], false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			s.at += i + 1
			if escaped {
				return s.unescape(text[:i])
			}
			return text[:i]
		case c == '\\':
			escaped = true
			i++
		case c < ' ':
			s.at += i
			s.unexpected("control characters to be escaped")
			return nil
		}
	}
	s.at = len(s.text)
	s.unexpected("a closing quote")
	return nil
}

func (s *scanner) unescape(raw []byte) []byte {
	text, kept := s.scratch[:0], maxQuoted+1
	if s.lastPass {
		text, kept = raw[:0], len(raw)
	}
	for ; len(raw) > 0; text = text[:min(len(text), kept)] {
		if raw[0] != '\\' {
			text, raw = append(text, raw[0]), raw[1:]
			continue
		}
		r, length := codeUnit(raw), 6
		if short := shortEscapes[raw[1]]; short != 0 {
			r, length = rune(short), 2
		} else if utf16.IsSurrogate(r) {
			if r, length = utf16.DecodeRune(r, codeUnit(raw[6:])), 12; r == utf8.RuneError {
				r = -1
			}
		}
		if r < 0 {
			s.fail("bad JSON before byte %d of the header: invalid escape %s", s.at, quote(raw[:min(len(raw), length)]))
			return nil
		}
		text, raw = utf8.AppendRune(text, r), raw[length:]
	}
	return text
}

// codeUnit decodes a leading \uXXXX, or returns -1.
func codeUnit(raw []byte) rune {
	if len(raw) < 6 || raw[0] != '\\' || raw[1] != 'u' {
		return -1
	}
	var unit [2]byte
	if _, err := hex.Decode(unit[:], raw[2:6]); err != nil {
		return -1
	}
	return rune(unit[0])<<8 | rune(unit[1])
}

// acceptByte is accept without white space, for the inside of a number.
func (s *scanner) acceptByte(a, b byte) bool {
	if s.at < len(s.text) && (s.text[s.at] == a || s.text[s.at] == b) {
		s.at++
		return true
	}
	return false
}

func (s *scanner) digits() {
	start := s.at
	for s.at < len(s.text) && s.text[s.at]-'0' <= 9 {
		s.at++
	}
	if s.at == start {
		s.unexpected("a digit")
	}
}

func (s *scanner) number() []byte {
	s.peek()
	start := s.at
	s.acceptByte('-', '-')
	if !s.acceptByte('0', '0') {
		s.digits()
	}
	if s.acceptByte('.', '.') {
		s.digits()
	}
	if s.acceptByte('e', 'E') {
		s.acceptByte('+', '-')
		s.digits()
	}
	return s.text[start:s.at]
}

// natural returns the next number, which must be written as a plain integer.
func (s *scanner) natural(what string) int64 {
	text := s.number()
	var n int64
	for _, c := range text {
		digit := int64(c - '0')
		if digit > 9 || n > (math.MaxInt64-digit)/10 {
			s.fail("%s is %s, need a whole number from 0 to 2^63-1", what, quote(text))
			return 0
		}
		n = n*10 + digit
	}
	return n
}

// skip checks and passes over any value.
func (s *scanner) skip(depth int) {
	s.skipped++
	switch c := s.peek(); {
	case s.skipped > maxUnknownValues:
		s.fail("the header has more than the limit of %d values in unknown fields", maxUnknownValues)
	case (c == '{' || c == '[') && depth == maxNesting:
		s.fail("a field is nested deeper than the limit of %d", maxNesting)
	case c == '{':
		for more := s.open('{', '}'); more; more = s.more('}') {
			s.key()
			s.skip(depth + 1)
		}
	case c == '[':
		for more := s.open('[', ']'); more; more = s.more(']') {
			s.skip(depth + 1)
		}
	case c == '"':
		s.string()
	case c == '-' || c-'0' <= 9:
		s.number()
	case !s.acceptWord("null") && !s.acceptWord("true") && !s.acceptWord("false"):
		s.unexpected("a value")
	}
}
