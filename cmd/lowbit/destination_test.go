package main

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
)

func TestExistingDestinationNeedsForce(t *testing.T) {
	for _, source := range []string{dense, dense + "/model-00001-of-00002.safetensors"} {
		out, want := freshPath(t)+filepath.Ext(source), freshPath(t)+filepath.Ext(source)
		succeeds(t, "quantize", source, want, "--scheme", "fp8-tensor")
		succeeds(t, "quantize", source, out)
		old := hashes(t, out)
		command(t, "quantize", source, out, "--scheme", "fp8-tensor").ends(1, out, "--force")
		holds(t, out, old)
		succeeds(t, "quantize", source, out, "--scheme", "fp8-tensor", "--force")
		holds(t, out, hashes(t, want))
		standsAlone(t, out)
	}
}

func TestDestinationMustNotHoldTheSource(t *testing.T) {
	source := copyOf(t, dense)
	parent, before := filepath.Dir(source), hashes(t, source)
	destinations := []string{source, source + "/", source + "/../out", source + "/.", parent, source + "/config.json"}
	if alias := freshPath(t); os.Symlink(parent, alias) == nil {
		destinations = append(destinations, filepath.Join(alias, "out"))
	}
	for _, dst := range destinations {
		command(t, "quantize", source, dst, "--force").ends(1, "source")
		holds(t, source, before)
		standsAlone(t, source)
	}
}

func TestDamagedSources(t *testing.T) {
	const shard = "model-00002-of-00002.safetensors"
	replacing := func(from, to string) func([]byte) []byte {
		return func(data []byte) []byte { return bytes.Replace(data, []byte(from), []byte(to), 1) }
	}
	for _, c := range []struct {
		file, cause string
		damage      func([]byte) []byte
	}{
		{shard, "truncated", func(data []byte) []byte { return data[:len(data)-1] }},
		{shard, "extra bytes", func(data []byte) []byte { return append(data, 0) }},
		{shard, "0 bytes", func([]byte) []byte { return nil }},
		{shard, "LFS", func([]byte) []byte { return []byte("version https://git-lfs.github.com/spec/v1\n") }},
		{shard, `unknown dtype "BF17"`, replacing("BF16", "BF17")},
		{"config.json", "JSON", func(data []byte) []byte { return data[:len(data)/2] }},
		{"model.safetensors.index.json", "../", replacing(`"model-00002`, `"../model-00002`)},
	} {
		source, out := copyOf(t, dense), copyOf(t, fixtures+"ct-w8a8")
		path, old := filepath.Join(source, c.file), hashes(t, out)
		check(t, os.WriteFile(path, c.damage(must(os.ReadFile(path))), 0o666))
		for _, args := range [][]string{{"quantize", source, out, "--force"}, {"inspect", source}, {"compare", dense, source}} {
			command(t, args...).ends(1, c.file, c.cause)
		}
		holds(t, out, old)
		standsAlone(t, out)
	}
}
