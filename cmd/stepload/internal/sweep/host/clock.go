package host

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/cmd/stepload/internal/gpu"
	"stepcheck/projector/external"
)

// LockClock locks the clock of the GPUs, or of all if none is named, with smi: nvidia-smi,
// or a command that ends in it. The clock is restored by restore, or when this process dies.
func LockClock(smi []string, gpus []int, mhz int) (restore func() error, err error) {
	if len(gpus) > 0 {
		smi = slices.Concat(smi, []string{"-i", gpu.List(gpus)})
	}
	lock, reset := slices.Concat(smi, []string{"-lgc", fmt.Sprintf("%d,%d", mhz, mhz)}), slices.Concat(smi, []string{"-rgc"})
	release, err := guard(reset...)
	if err != nil {
		return nil, err
	}
	restore = func() error {
		defer release()
		err := runSMI(reset)
		if err != nil {
			return fmt.Errorf("the GPU clocks may still be locked: %w; run that command yourself", err)
		}
		return nil
	}
	err = runSMI(lock)
	if err != nil {
		_ = restore() // some GPUs may have taken the lock; without the right to, this fails too
		return nil, fmt.Errorf("cannot lock the clock: %w; it takes root, as with \"clock-command: sudo -n nvidia-smi\"", err)
	}
	return restore, nil
}

// runSMI is deaf to Ctrl-C, so that the state of the clocks is always known.
func runSMI(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	output, err := external.Process(ctx, args).CombinedOutput()
	said := strings.Join(strings.Fields(string(output)), " ")
	if err == nil && strings.Contains(strings.ToLower(said), "not supported") {
		err = errors.New("refused") // nvidia-smi makes a warning of it, and exits with 0
	}
	if err != nil && said != "" {
		err = fmt.Errorf("%w (%.300s)", err, said)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", cli.Quote(args), err)
	}
	return nil
}
