package model

// Detail says how well a log tells the batch.
type Detail string

// The levels of detail, best first.
const (
	DetailRequests  Detail = "requests"  // exact
	DetailTotals    Detail = "totals"    // sums, spread evenly over the requests
	DetailEstimated Detail = "estimated" // context inferred
	DetailWindows   Detail = "windows"   // no steps, but a [Window] for each stretch of time
)

// A Run is what a log says about itself, and what reading it has left out so far.
type Run struct {
	Name      string // the log's file name
	Format    string
	Clock     string // the timer that gives the actual time
	Detail    Detail
	Simulated bool // made by an emulator or by hand: it proves nothing about a model
	Spec      Spec // what the log says of its deployment

	// Restarted is what it has said of a later start of the server, as far as it has been read.
	Restarted *Spec

	Kernels []KernelSum // of a profiler's trace, the largest first

	Idle       int            // steps with no request
	Skipped    int            // steps that could not be read or have no usable time
	SkippedFor map[string]int // Skipped, by the warning's kind
}
