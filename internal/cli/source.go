package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/lowbit-go/lowbit/checkpoint"
	"github.com/lowbit-go/lowbit/internal/hub"
)

// need is how much of a checkpoint a command reads.
type need bool

const (
	headers    need = false
	everything need = true
)

// withModel opens a checkpoint for the length of use.
func (a *app) withModel(ctx context.Context, source string, reads need, use func(*checkpoint.Model) error) (err error) {
	path, previews := source, ""
	id, remote := hubID(source)
	if remote && reads == headers {
		if previews, err = os.MkdirTemp("", "lowbit-headers-"); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(previews)) }()
	}
	if remote {
		path, err = a.download(ctx, id, previews)
	} else {
		err = checkExists(source)
	}
	if err != nil {
		return err
	}
	model, err := checkpoint.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(use(model), model.Close())
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// hubID reports whether source means a model on the Hub. What exists here wins.
func hubID(source string) (hub.ID, bool) {
	id, ok := hub.ParseID(source)
	return id, ok && !exists(source) && !strings.HasSuffix(source, ".safetensors")
}

func (a *app) download(ctx context.Context, id hub.ID, previews string) (string, error) {
	client, err := hub.FromEnvironment(os.Getenv)
	if err != nil {
		return "", err
	}
	client.Previews = previews
	client.Progress = a.status.progress("downloading")
	client.Warn = func(message string) { a.status.warn(message) }
	defer a.status.endProgress()
	folder, err := client.Fetch(ctx, id)
	if err != nil && ctx.Err() == nil {
		err = fmt.Errorf("%w\n(there is no file or folder %s, so it was taken as a Hub id)", err, id.Repo)
	}
	return folder, err
}

func checkExists(source string) error {
	_, statErr := os.Lstat(source)
	switch {
	case statErr != nil && (strings.HasPrefix(source, "https://") || strings.HasPrefix(source, "http://")):
		return fmt.Errorf("%s is a web address; give a Hub model by its id, ORG/NAME[@REV]", source)
	case errors.Is(statErr, fs.ErrNotExist):
		return fmt.Errorf("there is no file or folder %s, and it is not a Hub id (ORG/NAME[@REV])", source)
	}
	return statErr
}
