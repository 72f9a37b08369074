package cli

import (
	"bufio"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// printable spells out whatever a terminal would act on or hide: control
// characters, direction overrides and bytes that are not UTF-8.
func printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			out.WriteString(text[:size])
		} else {
			out.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// printableJSON escapes what encoding/json leaves for a terminal to act on.
func printableJSON(encoded []byte) []byte {
	var out []byte
	copied := 0
	for i, c := range encoded {
		if c <= '~' || !utf8.RuneStart(c) {
			continue
		}
		if r, size := utf8.DecodeRune(encoded[i:]); !unicode.IsGraphic(r) {
			out, copied = append(out, encoded[copied:i]...), i+size
			for _, unit := range utf16.AppendRune(nil, r) {
				out = fmt.Appendf(out, `\u%04x`, unit)
			}
		}
	}
	if copied == 0 {
		return encoded
	}
	return append(out, encoded[copied:]...)
}

// page writes text for people. Everything that goes through it is made printable.
type page struct{ out *bufio.Writer }

func (p *page) line(format string, args ...any) {
	_, _ = p.out.WriteString(printable(strings.TrimRight(fmt.Sprintf(format, args...), " ")) + "\n") // see app.stdout
}

// table writes a blank line and rows under headings. A heading that starts with
// ">" aligns its column to the right. A table without rows is left out.
func (p *page) table(headings []string, rows [][]string) {
	if len(rows) > 0 {
		p.line("")
		p.columns(headings, rows)
	}
}

func (p *page) columns(headings []string, rows [][]string) {
	const widest = 100 // one long name must not pad every row
	titles, widths := make([]string, len(headings)), make([]int, len(headings))
	for i, heading := range headings {
		titles[i] = strings.TrimPrefix(heading, ">")
	}
	rows = append([][]string{slices.Clone(titles)}, rows...)
	for _, row := range rows {
		for i := range row {
			row[i] = printable(row[i])
			widths[i] = max(widths[i], min(utf8.RuneCountInString(row[i]), widest))
		}
	}
	for _, row := range rows {
		for i, width := range widths {
			if titles[i] == headings[i] {
				width = -width
			}
			row[i] = fmt.Sprintf("%*s", width, row[i])
		}
		p.line("%s", strings.Join(row, "  "))
	}
}

// rowsOf makes a row of each item.
func rowsOf[T any](items []T, row func(T) []string) [][]string {
	rows := make([][]string, len(items))
	for i, item := range items {
		rows[i] = row(item)
	}
	return rows
}

func first[T any](items []T, count int) []T { return items[:min(count, len(items))] }

// scaled writes value to three figures, in the first unit that keeps it under 1000.
func scaled(value float64, units ...string) string {
	for len(units) > 1 && value >= 999.5 {
		value, units = value/1000, units[1:]
	}
	if value >= 999.5 {
		return fmt.Sprintf("%.0f%s", value, units[0])
	}
	return fmt.Sprintf("%.3g%s", value, units[0])
}

func sizeText(bytes int64) string {
	return scaled(float64(bytes), " B", " kB", " MB", " GB", " TB")
}

func countText(count int64) string { return scaled(float64(count), "", "K", "M", "B", "T") }

func secondsText(seconds float64) string { return scaled(seconds*1e9, " ns", " µs", " ms", " s") }

func percentText(share float64) string { return scaled(share*100, "%") }

func ratio(part, whole int64) float64 { return float64(part) / float64(max(whole, 1)) }

func joinInts(values []int, separator string) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = strconv.Itoa(value)
	}
	return strings.Join(texts, separator)
}

func shapeText(shape []int) string {
	if len(shape) == 0 {
		return "scalar"
	}
	return joinInts(shape, "x")
}

func plural(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", count, noun)
}
