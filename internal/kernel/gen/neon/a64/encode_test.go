package a64

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/arch/arm64/arm64asm"
)

type instruction struct {
	word uint32
	text string
}

// samples has every form with each operand at each of its values, and the others at random.
func samples(t *testing.T) (all []instruction) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, name := range slices.Sorted(maps.Keys(forms)) {
		fields := forms[name].fields
		for swept, field := range fields {
			for value := field.least; value <= field.most; value++ {
				operands := make([]int, len(fields))
				for i, f := range fields {
					operands[i] = f.least + rng.IntN(f.most-f.least+1)
				}
				operands[swept] = value
				if name == "orr.16b" && operands[1] == operands[2] {
					continue // disassemblers call that mov
				}
				word, text, err := encode(name, operands...)
				if err != nil {
					t.Fatal(err)
				}
				all = append(all, instruction{word, text})
			}
		}
	}
	return all
}

// generated has the encoded instructions of the committed assembly, with their comments.
func generated(t *testing.T) (all []instruction) {
	line := regexp.MustCompile(`WORD \$0x(\w+) // (.*)`)
	for _, path := range []string{"../../../neon_arm64.s", "../../../matmul/neon_arm64.s"} {
		source, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		matches := line.FindAllStringSubmatch(string(source), -1)
		if len(matches) == 0 || len(matches) != strings.Count(string(source), "WORD") {
			t.Fatalf("%s has only %d words with a comment", path, len(matches))
		}
		for _, match := range matches {
			word, err := strconv.ParseUint(match[1], 16, 32)
			if err != nil {
				t.Fatal(err)
			}
			all = append(all, instruction{uint32(word), match[2]})
		}
	}
	return all
}

func TestEncodingsMatchGoDisassembler(t *testing.T) {
	tooNew := []string{"sdot", "usdot", "usmmla"}
	for _, want := range append(samples(t), generated(t)...) {
		if slices.Contains(tooNew, strings.Fields(want.text)[0]) {
			continue
		}
		decoded, err := arm64asm.Decode(binary.LittleEndian.AppendUint32(nil, want.word))
		if got := arm64asm.GNUSyntax(decoded); err != nil || got != want.text {
			t.Fatalf("%#08x is %q (%v), want %q", want.word, got, err, want.text)
		}
	}
}

func TestEncodingsMatchBinutils(t *testing.T) {
	objdump, err := exec.LookPath("aarch64-linux-gnu-objdump")
	if err != nil && os.Getenv("LOWBIT_REQUIRE_ISA") != "neon" {
		t.Skip("needs the Debian package binutils-aarch64-linux-gnu")
	} else if err != nil {
		t.Fatal(err)
	}
	all, path := append(samples(t), generated(t)...), filepath.Join(t.TempDir(), "code")
	var code []byte
	for _, in := range all {
		code = binary.LittleEndian.AppendUint32(code, in.word)
	}
	if err := os.WriteFile(path, code, 0o600); err != nil {
		t.Fatal(err)
	}
	listing, err := exec.Command(objdump, "-D", "-b", "binary", "-m", "aarch64", path).Output()
	if err != nil {
		t.Fatal(err)
	}
	lines := regexp.MustCompile(`(?m)^ *\w+:\t\w+ \t(\S+)\t(.*)$`).FindAllSubmatch(listing, -1)
	if len(lines) != len(all) {
		t.Fatalf("objdump lists %d instructions, want %d", len(lines), len(all))
	}
	for i, want := range all {
		if got := fmt.Sprintf("%s %s", lines[i][1], lines[i][2]); got != want.text {
			t.Fatalf("%#08x is %q, want %q", want.word, got, want.text)
		}
	}
}

func TestWhatCannotBeEncodedIsRefused(t *testing.T) {
	for name, operands := range map[string][]int{
		"fmul.16b":  {0, 1, 2},
		"fmul.4s":   {0, 1},
		"fadd.4s":   {0, 1, 32},
		"sdot.4s[]": {0, 1, 2, 4},
		"ushr.16b":  {0, 1, 0},
		"shl.16b":   {0, 1, 8},
	} {
		if word, _, err := encode(name, operands...); err == nil {
			t.Errorf("%s %v gave %#08x", name, operands, word)
		}
	}
}
