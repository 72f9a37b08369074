package corpus

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/parquet-go/parquet-go"

	"github.com/lowbit-go/lowbit/tokenizer"
)

// maxRecord is the most bytes in a record of JSON.
const maxRecord = 64 << 20

// The fields that data sets usually have, in the order that they are looked for.
var (
	chatFields = []string{"messages", "conversations", "conversation"}
	textFields = []string{"text", "content"}
	// ShareGPT's names for roles.
	roles = map[string]string{"human": "user", "gpt": "assistant"}
)

var errNoField = fmt.Errorf("it has none of the fields %s", strings.Join(slices.Concat(textFields, chatFields), ", "))

func (c *collector) readLines(r io.Reader) error {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxRecord)
	for number := 1; !c.full() && lines.Scan(); number++ {
		if len(bytes.TrimSpace(lines.Bytes())) == 0 {
			continue
		}
		if err := c.addJSON(lines.Bytes()); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("a line is above the limit of %d bytes", maxRecord)
	}
	return lines.Err()
}

// readJSON takes an array of records, or else lines.
func (c *collector) readJSON(r io.Reader) error {
	buffered := bufio.NewReader(r)
	if start, _ := buffered.Peek(buffered.Size()); !bytes.HasPrefix(bytes.TrimSpace(start), []byte("[")) {
		return c.readLines(buffered)
	}
	limited := &io.LimitedReader{R: buffered, N: maxRecord}
	records := json.NewDecoder(limited)
	_, err := records.Token()
	for number := 1; err == nil && !c.full() && records.More(); number++ {
		var record json.RawMessage
		if err = records.Decode(&record); limited.N == 0 {
			err = fmt.Errorf("it is above the limit of %d bytes", maxRecord)
		}
		if limited.N = maxRecord; err == nil {
			err = c.addJSON(record)
		}
		if err != nil {
			return fmt.Errorf("record %d: %w", number, err)
		}
	}
	if err == nil && !c.full() {
		if _, err = records.Token(); err != nil || records.More() {
			return errors.New("it is not one whole array; records on lines of their own need a name that ends in .jsonl")
		}
	}
	return err
}

func (c *collector) addJSON(text []byte) error {
	if !utf8.Valid(text) {
		return errors.New("it is not UTF-8")
	}
	var record any
	if err := json.Unmarshal(text, &record); err != nil {
		return fmt.Errorf("%w; need one JSON object on each line, or an array of them in a .json file", err)
	}
	return c.addRecord(record)
}

func (c *collector) addRecord(record any) error {
	switch record := record.(type) {
	case string:
		return c.addText(record)
	case []any:
		return c.addMessages(record)
	case map[string]any:
		empty := false
		for _, field := range slices.Concat(chatFields, textFields) {
			value, has := record[field]
			if list, isList := value.([]any); value != nil && (!isList || len(list) > 0) {
				return c.addField(field, value)
			}
			empty = empty || has
		}
		if empty {
			return c.ctx.Err()
		}
	}
	return errNoField
}

func (c *collector) addField(field string, value any) error {
	switch value := value.(type) {
	case string:
		if slices.Contains(textFields, field) {
			return c.addText(value)
		}
	case []any:
		return c.addMessages(value)
	}
	return fmt.Errorf("its field %s has the wrong type: text is a string, and a chat a list of messages", field)
}

func (c *collector) addMessages(list []any) error {
	messages := make([]tokenizer.Message, len(list))
	// A call of a tool may lack a content. If all messages do, it is under another name.
	if len(list) > 0 && !slices.ContainsFunc(list, hasContent) {
		return errors.New("no message has a content; need objects with a role and a content")
	}
	for i, item := range list {
		fields, _ := item.(map[string]any)
		text := func(key string) string {
			s, _ := fields[key].(string)
			return s
		}
		role := strings.ToLower(strings.TrimSpace(cmp.Or(text("role"), text("from"))))
		if role == "" {
			return fmt.Errorf("message %d has no role; need objects with a role and a content", i+1)
		}
		messages[i] = tokenizer.Message{Role: cmp.Or(roles[role], role), Content: cmp.Or(text("content"), text("value"), textParts(fields["content"]))}
	}
	return c.addChat(messages)
}

func hasContent(message any) bool {
	fields, _ := message.(map[string]any)
	_, content := fields["content"]
	_, value := fields["value"]
	return content || value
}

// textParts joins the text of a content that is a list of parts.
func textParts(content any) string {
	var all strings.Builder
	parts, _ := content.([]any)
	for _, part := range parts {
		fields, _ := part.(map[string]any)
		text, _ := fields["text"].(string)
		all.WriteString(text)
	}
	return all.String()
}

func (c *collector) readParquet(r io.ReaderAt, size int64) (err error) {
	defer func() { // the library panics on some damage
		if failure := recover(); failure != nil {
			err = fmt.Errorf("it is not valid Parquet: %v", failure)
		}
	}()
	file, err := parquet.OpenFile(r, size, parquet.SkipBloomFilters(true), parquet.SkipPageIndex(true))
	if err != nil {
		return fmt.Errorf("it is not valid Parquet: %w", err)
	}
	rows := parquet.NewReader(file)
	defer rows.Close()
	for number := 1; !c.full() && int64(number) <= file.NumRows(); number++ {
		record := map[string]any{}
		err := rows.Read(&record)
		if err == nil {
			err = c.addRecord(record)
		}
		if err != nil {
			return fmt.Errorf("row %d: %w", number, err)
		}
	}
	return nil
}
