package corpus

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/parquet-go/parquet-go"
	"golang.org/x/text/encoding/unicode"

	"github.com/lowbit-go/lowbit/tokenizer"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// letters has a token for each ASCII character. $ ends a document, and ^ may start a window.
func letters(withBOS bool) *tokenizer.Tokenizer {
	vocabulary := map[string]int{}
	for id := range 128 {
		vocabulary[string(rune(id))] = id
	}
	file := map[string]any{"model": map[string]any{"type": "BPE", "vocab": vocabulary, "merges": []string{}}}
	if withBOS {
		file["post_processor"] = json.RawMessage(`{"type": "TemplateProcessing", "special_tokens": {"^": {"id": "^", "ids": [94], "tokens": ["^"]}},
			"single": [{"SpecialToken": {"id": "^", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}], "pair": []}`)
	}
	return must(tokenizer.Load(fstest.MapFS{
		"tokenizer.json": {Data: must(json.Marshal(file))},
		"tokenizer_config.json": {Data: []byte(`{"bos_token": "^", "eos_token": "$",
			"chat_template": "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"}`)},
	}))
}

// windowsOf spells three windows of four tokens.
func windowsOf(t testing.TB, tokens *tokenizer.Tokenizer, name, content string) (string, error) {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	text, err := Read(t.Context(), path, tokens, 3, 4)
	if err != nil {
		return "", err
	}
	var spelled []byte
	for _, window := range text.Windows {
		for _, id := range window {
			spelled = append(spelled, byte(id))
		}
		spelled = append(spelled, '|')
	}
	return string(spelled), nil
}

func parquetOf[Row any](rows ...Row) string {
	var file bytes.Buffer
	if err := parquet.Write(&file, rows, parquet.Compression(&parquet.Snappy)); err != nil {
		panic(err)
	}
	return file.String()
}

type textRow struct {
	ID   int     `parquet:"id"`
	Text *string `parquet:"text,optional"`
}

type message struct {
	Role    string `parquet:"role"`
	Content string `parquet:"content"`
}

type chatRow struct {
	Messages []message `parquet:"messages,list"`
}

func TestEveryFormOfText(t *testing.T) {
	const plain, documents, chat = "one\n|two\n|six\n|", "one$|thre|e$ab|", "u:hi|;a:y|eah;|"
	utf16, tokens := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder(), letters(false)
	lines := "{\"text\": \"one\"}\n\n{\"text\": null}\n{\"id\": 1, \"content\": \"three\"}\n\"abc\""
	for _, c := range [][3]string{
		{"a.txt", "one\ntwo\nsix\nten\n", plain},
		{"short", "one\ntwo\nsi", "one\n|two\n|"},
		{"a.txt", "\ufeffone\r\ntwo\r\nsix\r\n", plain},
		{"a.txt", must(utf16.String("one\r\ntwo\r\nsix\r\n")), plain},
		{"a.txt", "one\rtwo\rsix\r", plain},
		{"a.json", lines, documents},
		{"a.json", "\ufeff [\r\n {\"text\":\n\"one\"}, \"three\", \"abc\", not read", documents},
		{"a.json", `[[{"role": "User", "content": "hi"}, {"role": "assistant ", "content": "yeah"}]]`, chat},
		{"a.jsonl", lines + "\nnot read", documents},
		{"A.JSONL", must(utf16.String(strings.ReplaceAll(lines, "\n", "\r\n"))), documents},
		{"a.jsonl", `{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": [{"type": "text", "text": "yeah"}]}]}`, chat},
		{"a.jsonl", `{"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "tool_calls": []}]}`, "u:he|llo;|"},
		{"a.jsonl", `{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yeah"}]}`, chat},
		{"a.parquet", parquetOf(textRow{1, new("one")}, textRow{2, nil}, textRow{3, new("three")}, textRow{4, new("abc")}), documents},
		{"a.parquet", parquetOf(chatRow{[]message{{"user", "hi"}, {"assistant", "yeah"}}}), chat},
	} {
		if got, err := windowsOf(t, tokens, c[0], c[1]); got != c[2] || err != nil {
			t.Errorf("%s with %.40q: got %q and %v, want %q", c[0], c[1], got, err, c[2])
		}
	}
	if got := must(windowsOf(t, letters(true), "a.txt", "abcdefghijk")); got != "^abc|^def|^ghi|" {
		t.Errorf("with a BOS token, got %q", got)
	}
}

func TestBadTextNamesItsCause(t *testing.T) {
	for _, c := range [][3]string{
		{"a.txt", "caf\xe9 au lait", "not UTF-8"},
		{"a.bin", parquetOf(textRow{1, new("one")}), ".parquet"},
		{"a.jsonl", "\"a\"\n\"caf\xe9\"", "line 2: it is not UTF-8"},
		{"a.jsonl", "\"a\"\n{\"text\": ", "line 2"},
		{"a.txt", "a\x00b\x00", "NUL"},
		{"a.json", `["a", {"text": 5}]`, "record 2: its field text"},
		{"a.json", `["a"`, "not one whole array"},
		{"a.json", `["a"] ["b"]`, "not one whole array"},
		{"a.jsonl", "[\n{\"text\": \"a\"}]", "one JSON object on each line"},
		{"a.jsonl", `{"prompt": "a"}`, "none of the fields text"},
		{"a.jsonl", `{"text": 5}`, "text has the wrong type"},
		{"a.jsonl", `{"messages": [{"content": "a"}]}`, "message 1 has no role"},
		{"a.jsonl", `{"messages": [{"role": "user", "text": "a"}]}`, "line 1: no message has a content"},
		{"a.parquet", "version https://git-lfs", "not valid Parquet"},
		{"a.parquet", parquetOf(struct{ Prompt string }{"a"}), "row 1: it has none of the fields"},
	} {
		if _, err := windowsOf(t, letters(false), c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) || !strings.Contains(err.Error(), c[0]) {
			t.Errorf("%s with %.40q: got %v, want %q", c[0], c[1], err, c[2])
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(`{"messages": [{"role": "user", "content": "hi"}]}`+"\n\"text\""), uint8(1))
	f.Add([]byte(parquetOf(chatRow{[]message{{"user", "hi"}}})), uint8(2))
	f.Add([]byte("\xff\xfea\x00"), uint8(0))
	f.Add([]byte(`[{"conversations": [{"from": "human", "value": "hi"}]}, "text"]`), uint8(3))
	f.Add([]byte(parquetOf(textRow{1, new("one")}, textRow{2, nil})), uint8(2))
	tokens := letters(false)
	f.Fuzz(func(t *testing.T, data []byte, kind uint8) {
		c := &collector{ctx: t.Context(), tokenizer: tokens, own: 4, need: 12}
		if c.read(bytes.NewReader(data), int64(len(data)), []string{".txt", ".jsonl", ".parquet", ".json"}[kind%4]) != nil {
			return
		}
		for _, id := range c.tokens {
			if id < 0 || id >= tokens.Len() {
				t.Fatalf("got the token %d", id)
			}
		}
	})
}
