package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"

	"github.com/lowbit-go/lowbit/safetensors"
)

const (
	// smallTensor covers the shapes and format notes that layouts store as tensors.
	smallTensor = 1 << 10
	// Small tensors this close are fetched in one request, of at most largestSpan.
	smallGap    = 256 << 10
	largestSpan = 16 << 20
)

var errNoPreview = errors.New("headers cannot be fetched alone")

// preview makes Previews look like the snapshot. Each of the missing weights is a
// sparse file there, with its real header and small tensors, and zeros for the rest.
func (d *download) preview(ctx context.Context, weights []entry) error {
	if runtime.GOOS == "windows" { // files are not sparse by default, and links need a privilege
		return errNoPreview
	}
	if err := each(ctx, weights, d.standIn); err != nil {
		return err
	}
	snapshot, err := filepath.Abs(d.store.snapshot(d.commit))
	if err != nil {
		return err
	}
	entries, _ := os.ReadDir(snapshot) // it is absent if the repository holds only weights
	for _, entry := range entries {
		err := os.Symlink(filepath.Join(snapshot, entry.Name()), filepath.Join(d.Previews, entry.Name()))
		if err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	return nil
}

func (d *download) standIn(ctx context.Context, file entry) (err error) {
	local, err := openPartial(filepath.Join(d.Previews, file.Path))
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, local.Close()); err != nil {
			err = fmt.Errorf("%s: %w", file.Path, err)
		}
	}()
	if local.Truncate(file.Size) != nil {
		return errNoPreview
	}
	// Whatever is read from the Hub lands at the same place in the stand-in.
	remote := readerAtFunc(func(data []byte, offset int64) (int, error) {
		if err := d.readRange(ctx, file, data, offset); err != nil {
			return 0, err
		}
		return local.WriteAt(data, offset)
	})
	parsed, err := safetensors.NewFile(remote, file.Size)
	if err != nil {
		return err
	}
	for _, span := range smallSpans(parsed.Tensors()) {
		if _, err := remote(make([]byte, span.end-span.start), span.start); err != nil {
			return err
		}
	}
	return nil
}

type readerAtFunc func([]byte, int64) (int, error)

func (f readerAtFunc) ReadAt(data []byte, offset int64) (int, error) { return f(data, offset) }

type span struct{ start, end int64 }

func smallSpans(tensors []safetensors.Info) (spans []span) {
	for _, t := range tensors {
		last, end := len(spans)-1, t.Offset+t.Size
		switch {
		case t.Size == 0 || t.Size > smallTensor:
		case last >= 0 && t.Offset-spans[last].end <= smallGap && end-spans[last].start <= largestSpan:
			spans[last].end = end
		default:
			spans = append(spans, span{t.Offset, end})
		}
	}
	return spans
}

func (d *download) readRange(ctx context.Context, file entry, data []byte, offset int64) error {
	byteRange := fmt.Sprintf("%d-%d", offset, offset+int64(len(data))-1)
	return d.retry(ctx, maxAttempts, func() error {
		return d.request(ctx, http.MethodGet, d.fileAddress(file), byteRange, func(reply *http.Response) error {
			if start, ok := rangeStart(reply); !ok || start != offset {
				return errNoPreview
			}
			_, err := io.ReadFull(reply.Body, data)
			return err
		})
	})
}
