// Package export publishes GPU readings and request latencies while a load runs, to
// Prometheus and to Azure Application Insights. Taking in a measurement only updates
// memory, so no collector can hold up the load.
package export

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"stepcheck/cmd/internal/cli"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

// Options are the flags of export, and its keys in a plan.
type Options struct {
	Prometheus  string        `yaml:"prometheus,omitempty" group:"Export" placeholder:"[HOST:]PORT" help:"Serve live metrics at /metrics, on 127.0.0.1 unless a host is given."`
	AppInsights bool          `yaml:"app-insights,omitempty" group:"Export" help:"Send live metrics to the Azure resource that APPLICATIONINSIGHTS_CONNECTION_STRING names."`
	Every       time.Duration `name:"app-insights-interval" yaml:"app-insights-interval,omitempty" group:"Export" placeholder:"D" help:"Time between sendings (default: 15s)."`
	HostLabel   string        `yaml:"host-label,omitempty" group:"Export" placeholder:"NAME" help:"This machine's name in the metrics (default: its host name)."`
}

// Check reports what is wrong with the options.
func (o Options) Check() error {
	if o.Every < 0 {
		return fmt.Errorf("app-insights-interval must be above zero, not %s", o.Every)
	}
	if o.Prometheus != "" {
		_, err := cli.MetricsAddress(o.Prometheus)
		return err
	}
	return nil
}

// An Exporter is safe for concurrent use, and only its Close may wait.
type Exporter interface {
	// Point names the part of a sweep that the measurements from now on belong to.
	Point(name string)
	Sample(parse.Sample)
	Request(*record.Record)
	Close()
}

// Start returns the exporters that the options ask for. Samples come every period.
func Start(o Options, period time.Duration, warn func(string)) ([]Exporter, error) {
	name, _ := os.Hostname()
	host := cmp.Or(o.HostLabel, name, "unknown")
	var exporters []Exporter
	if o.AppInsights {
		to, err := parseConnection(os.Getenv(connectionVariable))
		if err != nil {
			return nil, err
		}
		exporters = append(exporters, startInsights(to, host, cmp.Or(o.Every, 15*time.Second), warn))
	}
	if o.Prometheus != "" {
		endpoint, err := startPrometheus(o.Prometheus, host, period)
		if err != nil {
			for _, e := range exporters {
				e.Close()
			}
			return nil, err
		}
		exporters = append(exporters, endpoint)
	}
	return exporters, nil
}
