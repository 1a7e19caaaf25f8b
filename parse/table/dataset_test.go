package table_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"stepcheck/parse/table"
)

func TestAnInterruptEndsTheReading(t *testing.T) {
	path := filepath.Join(t.TempDir(), "large")
	if err := os.WriteFile(path, make([]byte, 1<<20), 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	file, err := table.Open(ctx, path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	interrupt()
	if n, err := io.Copy(io.Discard, file); !errors.Is(err, context.Canceled) {
		t.Errorf("read %d bytes, and got %v", n, err)
	}
}
