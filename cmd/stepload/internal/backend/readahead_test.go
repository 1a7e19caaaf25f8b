package backend

import (
	"bytes"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/iotest"
)

func TestReadAheadLosesNothing(t *testing.T) {
	data := make([]byte, 2*aheadSize+100)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	r := &readAhead{source: bytes.NewReader(data), pool: &sync.Pool{New: func() any { return new([aheadSize]byte) }}}
	if err := iotest.TestReader(r, data); err != nil || r.borrowed != nil {
		t.Errorf("%.200v; the buffer is kept: %v", err, r.borrowed != nil)
	}
}
