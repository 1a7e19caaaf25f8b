package sweep

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/cmd/stepload/internal/pause"
	"stepcheck/cmd/stepload/internal/sweep/plan"
	"stepcheck/projector/load/record"
)

const (
	probeEvery   = 100 * time.Millisecond // at first
	probeAtLeast = time.Second
	probeTimeout = 10 * time.Second
)

// A probe asks a server whether it is well, with the headers and certificates of its load.
type probe struct {
	config *backend.Config
	health string
}

// newProbes returns one for each replica.
func newProbes(client backend.Options, health string) (probes []probe, err error) {
	configs, err := backend.Configure(client)
	for _, config := range configs {
		probes = append(probes, probe{config, health})
	}
	return probes, err
}

func (p probe) address() string {
	base := p.config.Base
	return net.JoinHostPort(base.Hostname(), cmp.Or(base.Port(), base.Scheme))
}

func (p probe) dial(ctx context.Context) error {
	conn, err := (&net.Dialer{Timeout: probeTimeout}).DialContext(ctx, "tcp", p.address())
	if err != nil {
		return err
	}
	return conn.Close()
}

func (p probe) ask(ctx context.Context) error {
	if p.health == plan.PortOnly {
		return p.dial(ctx)
	}
	url := p.health
	if strings.HasPrefix(url, "/") {
		url = p.config.RootRoute(url)
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	_, err := p.config.HTTP.Fetch(ctx, url, nil)
	return err
}

// await returns once the server is healthy. If ctx ends first, the error is its cause.
func (p probe) await(ctx context.Context, limit time.Duration) error {
	defer p.config.HTTP.Close()
	waiting, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	last := "no answer"
	for gap := probeEvery; ; gap = min(gap*11/10, probeAtLeast) {
		err := p.ask(waiting)
		if err == nil {
			return nil
		}
		cause, message := p.config.Explain(err)
		if isFinal(cause) {
			return fmt.Errorf("its health check gives %s; set health in the plan to the right path, or to %q", message, plan.PortOnly)
		}
		if waiting.Err() == nil {
			last = message
		}
		if !pause.For(waiting, gap) {
			return cmp.Or(context.Cause(ctx), fmt.Errorf("it was not healthy within %s (%s)", limit, last))
		}
	}
}

// isFinal reports whether waiting longer cannot help.
func isFinal(cause record.Cause) bool {
	return slices.Contains([]record.Cause{
		record.HTTPStatus(http.StatusUnauthorized), record.HTTPStatus(http.StatusNotFound), record.HTTPStatus(http.StatusMethodNotAllowed),
	}, cause)
}
