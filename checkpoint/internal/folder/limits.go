package folder

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"

	"github.com/lowbit-go/lowbit/internal/jsondoc"
	"github.com/lowbit-go/lowbit/internal/shardindex"
)

const (
	// MaxTensors is the most that a model may have, in all its shards.
	MaxTensors = shardindex.MaxTensors
	// maxNameParts bounds matching, which tries every run of a name's parts.
	maxNameParts = 64
	// maxFiles and maxDepth bound the walk of a folder, and end loops of links.
	maxFiles = shardindex.MaxShards
	maxDepth = 8
)

// ConfigLimits leaves room for a skip list that names every expert.
var ConfigLimits = jsondoc.Limits{Bytes: 32 << 20, Values: 500_000, Members: 500_000}

func (f *Folder) errTooMany() error {
	return fmt.Errorf("%s has more tensors than the limit of %d", f.Path, MaxTensors)
}

// countTensors looks in the headers for a key that each tensor has, so that too
// many are refused before any is built. It stops soon after MaxTensors. What is
// wrong with a file is left for the parser to say.
func countTensors(shards []Shard) (count int) {
	const key, lengthBytes, longestHeader = `"data_offsets"`, 8, 100_000_000
	buffer := make([]byte, 64<<10)
	for _, shard := range shards {
		if !shard.Stat.Mode().IsRegular() || count > MaxTensors {
			break
		}
		file, err := os.Open(shard.Path)
		if err != nil {
			break
		}
		n, _ := file.ReadAt(buffer[:lengthBytes], 0)
		if length := binary.LittleEndian.Uint64(buffer); n == lengthBytes && length <= longestHeader {
			// Pieces overlap by less than the key, so each is found once.
			for at := 0; at < int(length); at += len(buffer) - len(key) + 1 {
				n, _ = file.ReadAt(buffer[:min(len(buffer), int(length)-at)], int64(lengthBytes+at))
				count += bytes.Count(buffer[:n], []byte(key))
			}
		}
		_ = file.Close() // it was only read
	}
	return count
}
