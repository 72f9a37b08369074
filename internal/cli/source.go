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

// withModel opens a checkpoint for the length of use.
func (a *app) withModel(ctx context.Context, source string, use func(*checkpoint.Model) error) error {
	path, err := a.locate(ctx, source)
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

// locate returns the path of a checkpoint, after downloading it if need be.
func (a *app) locate(ctx context.Context, source string) (string, error) {
	id, remote := hubID(source)
	if !remote {
		return source, checkExists(source)
	}
	client, err := hub.FromEnvironment(os.Getenv)
	if err != nil {
		return "", err
	}
	client.Progress = a.status.progress("downloading")
	client.Warn = func(message string) { a.status.warn(message) }
	defer a.status.endProgress()
	folder, err := client.Fetch(ctx, id)
	if err != nil {
		return "", fmt.Errorf("there is no file or folder %s here, and %w", source, err)
	}
	return folder, nil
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
