package arch

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"

	"stepcheck/model/document"
)

// maxDimension is far above any real size.
const maxDimension = 1 << 22

// A config is a decoded config.json. Its getters take a key's spellings, read null as
// absent, and keep the first fault in err, so that readers need not check each call.
type config struct {
	values map[string]any
	err    *error
}

func decodeConfig(data []byte) (config, error) {
	data = document.ValidJSON(data)
	c := config{err: new(error)}
	err := json.Unmarshal(data, &c.values)
	var syntax *json.SyntaxError
	switch {
	case errors.As(err, &syntax):
		line := 1 + strings.Count(string(data[:syntax.Offset]), "\n")
		return c, fmt.Errorf("line %d: not valid JSON: %w", line, err)
	case err != nil || c.values == nil:
		return c, errors.New("not a model's config.json: expected a JSON object")
	}
	return c, nil
}

func (c config) failf(format string, args ...any) {
	if *c.err == nil {
		*c.err = fmt.Errorf(format, args...)
	}
}

func (c config) find(keys ...string) (key string, value any) {
	for _, key := range keys {
		value := c.values[key]
		if value != nil {
			return key, value
		}
	}
	return keys[0], nil
}

func (c config) has(keys ...string) bool {
	_, value := c.find(keys...)
	return value != nil
}

// count returns a whole number that may be zero, or fallback if there is none.
func (c config) count(fallback int, keys ...string) int {
	key, value := c.find(keys...)
	switch n := value.(type) {
	case nil:
		return fallback
	case []any:
		c.failf("%s is a list: per-layer shapes cannot be modelled", key)
		return fallback
	case float64:
		if n >= 0 && n <= maxDimension && n == math.Trunc(n) {
			return int(n)
		}
	}
	c.failf("%s is %#v; expected a whole number from 0 to %d", key, value, maxDimension)
	return fallback
}

// size returns a positive whole number, or fallback if there is none. With a fallback of 0
// the key is required. After a fault it returns 1, which is safe to divide by.
func (c config) size(fallback int, keys ...string) int {
	n := c.count(fallback, keys...)
	key, value := c.find(keys...)
	if n == 0 && value == nil {
		c.failf("the config has no %s", key)
	} else if n == 0 {
		c.failf("%s is 0; expected a positive number", key)
	}
	return max(n, 1)
}

func (c config) flag(fallback bool, keys ...string) bool {
	key, value := c.find(keys...)
	b, ok := value.(bool)
	if !ok && value != nil {
		c.failf("%s is %#v; expected true or false", key, value)
	}
	return b || !ok && fallback
}

func (c config) text(keys ...string) string {
	_, value := c.find(keys...)
	s, _ := value.(string)
	return s
}

func (c config) list(keys ...string) []any {
	_, value := c.find(keys...)
	items, _ := value.([]any)
	return items
}

// object returns a nested config, which is empty if there is none.
func (c config) object(keys ...string) config {
	_, value := c.find(keys...)
	values, _ := value.(map[string]any)
	return config{values, c.err}
}

// inherit adds the keys of other that c lacks.
func (c config) inherit(other map[string]any) {
	for key, value := range other {
		if c.values[key] == nil {
			c.values[key] = value
		}
	}
}
