// Command matmul generates the x86 kernels of package matmul.
package main

//go:generate go run . ../../matmul

import (
	"bytes"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"go/types"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"

	"github.com/lowbit-go/lowbit/internal/kernel/gen/evex"
	"github.com/lowbit-go/lowbit/internal/kernel/gen/packed"
)

// asm collects the file being written, and registry the Go that installs its kernels.
var (
	asm      *build.Context
	registry bytes.Buffer
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: matmul DIRECTORY")
	}
	for _, m := range []machine{avx2, avx512} {
		if err := generate(m, os.Args[1]); err != nil {
			log.Fatal(err)
		}
	}
}

func generate(m machine, directory string) error {
	asm = build.NewContext()
	asm.ConstraintExpr("!purego")
	registry.Reset()
	clear(constants)

	installer("use"+m.name, func() {
		floatKernels(m)
		rowKernels(m)
		read(m, "Plainly", 1, false)
		read(m, "Prefetching", 1, true)
		read(m, "SideBySide", streams, false)
		if !m.wide {
			dotKernels(m)
		}
	})
	if m.wide {
		installer("useVNNI", func() { dotKernels(m) })
		installer("useVBMI", func() { dotFamily(m, packed.Nibble, true) })
		installer("useBF16", func() { bf16Kernels(m) })
	}
	return write(filepath.Join(directory, strings.ToLower(m.name)+"_amd64"))
}

// installer generates kernels, and a method of the package's builder that installs them.
func installer(name string, kernels func()) {
	register("\nfunc (b builder) %s() {", name)
	kernels()
	register("}")
}

func register(line string, args ...any) { fmt.Fprintf(&registry, line+"\n", args...) }

// family generates a product for 1 to maxRows rows. kernel reports whether it
// covers the panel in one pass.
func family(name string, c codec, operand string, maxRows int, kernel func(name string, rows int) bool) {
	var names []string
	onePass := 0
	for rows := 1; rows <= maxRows; rows++ {
		names = append(names, fmt.Sprintf("%sx%d", name, rows))
		if kernel(names[rows-1], rows) {
			onePass = rows
		}
	}
	register("b.product(%s, %s, %d, %s)", c.Name, operand, onePass, strings.Join(names, ", "))
}

func write(stem string) error {
	file, err := asm.Result()
	if err != nil {
		return err
	}
	file.Includes = append(file.Includes, "go_asm.h")
	if err := pass.Compile.Execute(file); err != nil {
		return err
	}
	evex.Encode(file)
	config := printer.Config{Name: "internal/kernel/gen/matmul", Pkg: "matmul"}
	text, err := printer.NewGoAsm(config).Print(file)
	if err != nil {
		return err
	}
	stubs, err := printer.NewStubs(config).Print(file)
	if err != nil {
		return err
	}
	if stubs, err = format.Source(append(stubs, registry.Bytes()...)); err != nil {
		return err
	}
	if err := os.WriteFile(stem+".s", text, 0o644); err != nil {
		return err
	}
	return os.WriteFile(stem+".go", stubs, 0o644)
}

// declared stands in for the package. Field offsets come from go_asm.h, so
// only the names of its types matter here.
var declared = func() *types.Package {
	files := token.NewFileSet()
	source := must(parser.ParseFile(files, "", "package matmul; type (Tile struct{}; Stat struct{})", 0))
	return must(new(types.Config).Check("matmul", files, []*ast.File{source}, nil))
}()

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// function generates one function from body.
func function(name, signature string, body func()) {
	asm.Function(name)
	asm.Signature(must(gotypes.ParseSignatureInPackage(declared, signature)))
	if strings.ContainsAny(signature, "*[") {
		asm.Pragma("noescape")
	}
	labels = 0
	body()
	asm.VZEROUPPER()
	asm.RET()
}
