package quant

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/lowbit-go/lowbit/internal/shapes"
	"github.com/lowbit-go/lowbit/safetensors"
	"github.com/lowbit-go/lowbit/tensor"
)

// The limits of a saved file, which docs/tensors.md lists. Load checks them all
// before it builds a tensor, and Save writes nothing that is past them.
const (
	maxHeader  = 64 << 20 // parsing takes three times this, when the metadata fills it
	maxEntry   = 64 << 10 // a tensor's name and description together
	maxNesting = 8
)

// lengthBytes hold the length of a safetensors header, and come before it.
const lengthBytes = 8

func checkHeaderLength(length int64) error {
	if length > maxHeader {
		return fmt.Errorf("its header has %d bytes, above the limit of %d; use several files", length, maxHeader)
	}
	return nil
}

// checkStoredHeader leaves every other fault of the file to safetensors.Open, which explains them.
func checkStoredHeader(path string) error {
	if stat, err := os.Stat(path); err == nil && stat.Mode().IsRegular() && stat.Size() > maxHeader {
		if length := storedLength(path); length <= math.MaxUint32 { // more is another format's signature
			return checkHeaderLength(int64(length))
		}
	}
	return nil
}

// storedLength returns 0 if the file cannot be read.
func storedLength(path string) uint64 {
	var start [lengthBytes]byte
	if file, err := os.Open(path); err == nil {
		defer file.Close()
		_, _ = file.ReadAt(start[:], 0)
	}
	return binary.LittleEndian.Uint64(start[:])
}

func checkPlannedHeader(planes map[string]*tensor.Dense, metadata map[string]string) error {
	infos := make([]safetensors.Info, 0, len(planes))
	var dataBytes int64
	for name, plane := range planes {
		infos = append(infos, safetensors.Info{Name: name, DType: plane.DType(), Shape: plane.Shape()})
		dataBytes += tensor.CountBytes(plane)
	}
	header, err := safetensors.NewHeader(infos, metadata)
	if err != nil {
		return err
	}
	return checkHeaderLength(header.Size() - dataBytes - lengthBytes)
}

// checkEntries measures the JSON object of entries without decoding it, which
// takes a hundred times as long. Whether it is valid JSON is the decoder's to say.
func checkEntries(text string) error {
	var start, depth, items int // items is 0 outside a list
	inString := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case inString && c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case c == '{':
			depth, items = depth+1, 0
		case c == '[':
			depth, items = depth+1, 1
		case c == '}' || c == ']':
			depth, items = depth-1, 0
		case c == ',' && depth == 1:
			start = i
		case c == ',' && items > 0:
			items++
		}
		switch {
		case i-start > maxEntry:
			return pastLimit(text[start:], "its name and description are", maxEntry, "bytes")
		case depth > maxNesting:
			return pastLimit(text[start:], "its description is nested", maxNesting, "levels")
		case items > shapes.MaxRank:
			return pastLimit(text[start:], "its rank is", shapes.MaxRank, "dimensions")
		}
	}
	return nil
}

func pastLimit(entry, what string, limit int, unit string) error {
	_, name, _ := strings.Cut(entry, `"`)
	name, _, _ = strings.Cut(name, `":`)
	return fmt.Errorf("tensor %.200q: %s above the limit of %d %s", name, what, limit, unit)
}

func checkHistories(planes []safetensors.Info) error {
	for _, plane := range planes {
		if strings.HasSuffix(plane.Name, historySuffix) && plane.Size > 4*maxHistory {
			return fmt.Errorf("%.200q has %d bytes, above the limit of %d f32 values", plane.Name, plane.Size, maxHistory)
		}
	}
	return nil
}
