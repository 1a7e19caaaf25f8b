package need

import (
	"flag"

	_ "pgregory.net/rapid" // for its flag
)

// Property tests draw the same cases in every run. -rapid.seed=0 draws fresh ones.
func init() {
	seed := flag.Lookup("rapid.seed").Value
	if seed.String() == "0" {
		_ = seed.Set("1")
	}
}
