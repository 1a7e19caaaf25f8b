package external

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/samber/lo"
	"golang.org/x/sync/singleflight"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/projector"
)

const (
	answerSchema = "stepcheck.answer/1"
	remembered   = 8192 // batches
)

// A Cache is a projector that asks another about each recently seen batch only once,
// even when calls overlap. Failures are not remembered.
type Cache struct {
	projector projector.Projector
	dir       string
	identity  [sha256.Size]byte
	underWay  singleflight.Group
	recent    *lru.Cache[string, model.Estimate]
	writeErr  atomic.Pointer[error]
}

// NewCache returns a cache in front of p.
//
// If dir is not empty, answers are also kept there, one file each, for later runs and
// for other processes. They are filed under identity, which must change with anything that
// can change an answer: the model's version, its command line and its settings.
func NewCache(p projector.Projector, dir, identity string) (*Cache, error) {
	err := os.MkdirAll(cmp.Or(dir, "."), 0o777)
	if err != nil {
		return nil, fmt.Errorf("cannot make the cache: %w", err)
	}
	recent, err := lru.New[string, model.Estimate](remembered)
	return &Cache{projector: p, dir: dir, identity: sha256.Sum256([]byte(identity)), recent: recent}, err
}

// Project returns the known answer, or asks for it.
func (c *Cache) Project(ctx context.Context, batch model.Batch) (model.Estimate, error) {
	key := c.key(batch)
	answer, err, _ := c.underWay.Do(key, func() (any, error) {
		if estimate, known := c.recent.Get(key); known {
			return estimate, nil
		}
		estimate, err := c.fetch(ctx, key, batch)
		if err == nil {
			c.recent.Add(key, estimate)
		}
		return estimate, err
	})
	estimate, _ := answer.(model.Estimate)
	return estimate, err
}

// Err returns the first failure to store an answer. Such a failure costs time in a
// later run, and nothing in this one.
func (c *Cache) Err() error { return lo.FromPtr(c.writeErr.Load()) }

func (c *Cache) key(batch model.Batch) string {
	data := append(make([]byte, 0, sha256.Size+8*len(batch)), c.identity[:]...)
	for _, r := range batch {
		data = binary.AppendUvarint(data, uint64(r.Context))
		data = binary.AppendUvarint(data, uint64(r.Tokens))
		data = append(data, byte(columns["decoding"](r)))
	}
	digest := sha256.Sum256(data)
	return hex.EncodeToString(digest[:16])
}

// fetch gets an answer from the folder, or from the projector.
func (c *Cache) fetch(ctx context.Context, key string, batch model.Batch) (model.Estimate, error) {
	if c.dir == "" {
		return projector.Ask(ctx, c.projector, batch)
	}
	path := filepath.Join(c.dir, key[:2], key[2:]+".json")
	var file struct {
		Schema string `json:"schema"`
		estimateJSON
	}
	// A missing or damaged file is asked for again. So writing needs no rename: a file cut short is not valid JSON.
	data, _ := os.ReadFile(path)
	damage := json.Unmarshal(data, &file)
	estimate, err := file.estimate()
	if cmp.Or(damage, err, document.CheckSchema(file.Schema, answerSchema)) == nil {
		return estimate, nil
	}
	estimate, err = projector.Ask(ctx, c.projector, batch)
	if err != nil {
		return estimate, err
	}
	file.Schema, file.estimateJSON = answerSchema, toJSON(estimate)
	data, err = json.Marshal(file)
	err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, append(data, '\n'), 0o666))
	if err != nil {
		c.writeErr.CompareAndSwap(nil, new(fmt.Errorf("cannot store an answer in the cache: %w", err)))
	}
	return estimate, nil
}
