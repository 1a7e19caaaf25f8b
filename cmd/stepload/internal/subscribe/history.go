package subscribe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/api"
	v1 "github.com/prometheus/client_golang/api/prometheus/v1"
	prometheus "github.com/prometheus/common/model"
	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/parse"
)

// A history is a stretch of what a Prometheus server has scraped.
type history struct {
	api      v1.API
	selector string // more matchers, each after a comma
}

// History returns the source of the pages that Prometheus has kept of the last while. The
// labels are matchers, such as job=vllm,pod=~"llama.*".
func History(address string, since time.Duration, labels string) (Source, error) {
	parsed, err := url.Parse(address)
	if err != nil || parsed.Host == "" {
		return Source{}, errors.New("--prometheus takes the URL of a Prometheus server, such as http://localhost:9090")
	}
	client, _ := api.NewClient(api.Config{Address: address}) // it only parses the address
	h := history{api: v1.NewAPI(client)}
	h.selector, err = selectorOf(labels)
	return Source{name: parsed.Redacted(), read: func(ctx context.Context, _ io.Writer, log *Log) error {
		log.explain(fmt.Sprintf("Prometheus has no vLLM or SGLang with those labels that had requests in a whole window of %s (--every) in that time", log.Every))
		now := time.Now().Truncate(time.Millisecond)
		return h.copy(ctx, now.Add(-since.Truncate(log.Every)), now, log)
	}}, err
}

var matcher = regexp.MustCompile(`^\s*(\w+)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|[^,"]*?)\s*(?:,|$)`)

// selectorOf quotes each value anew, so that it stays a value.
func selectorOf(labels string) (selector string, _ error) {
	rest := strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(labels), "{"), "}")
	for rest != "" {
		match := matcher.FindStringSubmatch(rest)
		if match == nil {
			return "", fmt.Errorf(`--select takes labels such as job=vllm,pod=~"llama.*", not %q`, rest)
		}
		value, err := strconv.Unquote(match[3])
		if err != nil {
			value = strings.Trim(match[3], `"'`)
		}
		selector, rest = selector+","+match[1]+match[2]+strconv.Quote(value), rest[len(match[0]):]
	}
	return selector, nil
}

// copy asks for a few hundred points at a time, and for fewer where the server refuses so many.
func (h history) copy(ctx context.Context, from, to time.Time, log *Log) error {
	for points := 256; !from.After(to); {
		last := from.Add(time.Duration(points-1) * log.Every)
		pages, err := h.pages(ctx, v1.Range{Start: from, End: lo.Earliest(last, to), Step: log.Every}, log)
		switch refusal, _ := errors.AsType[*v1.Error](err); {
		case refusal != nil && (refusal.Type == v1.ErrClient || refusal.Type == v1.ErrBadResponse):
			return fmt.Errorf("it does not answer as Prometheus's API does (%s); check the URL's path, and any password in it", refusal.Msg)
		case refusal != nil && points > 1:
			points /= 4
			continue
		case err != nil:
			return err
		}
		for _, key := range slices.SortedFunc(maps.Keys(pages), pageKey.compare) {
			err := log.addPage(key.server, pages[key])
			if err != nil {
				return err
			}
		}
		from = last.Add(log.Every)
	}
	return nil
}

type pageKey struct {
	at     prometheus.Time
	server string
}

func (a pageKey) compare(b pageKey) int {
	return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.server, b.server))
}

// pages returns each server's page at each point of the range, with the time at which it was scraped.
func (h history) pages(ctx context.Context, r v1.Range, log *Log) (map[pageKey]*parse.Page, error) {
	all, always := parse.MetricNames()
	times, err := h.query(ctx, fmt.Sprintf("timestamp({__name__=~%q%s})", always, h.selector), r, log)
	if err != nil || len(times) == 0 {
		return nil, err
	}
	pages := map[pageKey]*parse.Page{}
	for _, stream := range times {
		server := serverOf(stream.Metric)
		for _, point := range stream.Values {
			pages[pageKey{point.Timestamp, server}] = &parse.Page{At: model.Some(float64(point.Value))}
		}
	}
	values, err := h.query(ctx, fmt.Sprintf("{__name__=~%q%s}", all, h.selector), r, log)
	for _, stream := range values {
		server, series := serverOf(stream.Metric), parse.NewSeries(stream.Metric)
		for _, point := range stream.Values {
			page := pages[pageKey{point.Timestamp, server}]
			if page != nil {
				page.Add(&series, float64(point.Value))
			}
		}
	}
	return pages, err
}

func (h history) query(ctx context.Context, query string, r v1.Range, log *Log) (prometheus.Matrix, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	value, warnings, _, err := h.api.QueryRange(ctx, query, r)
	for _, warning := range warnings {
		err = cmp.Or(err, log.Warn(model.Warning{Kind: "Prometheus", Message: "Prometheus: " + warning}))
	}
	matrix, _ := value.(prometheus.Matrix)
	return matrix, err
}

// serverOf names a replica by the labels that Prometheus gives a target.
func serverOf(labels prometheus.Metric) string {
	var parts []string
	for _, name := range []prometheus.LabelName{"cluster", "namespace", "job", "pod", "instance"} {
		parts = append(parts, string(labels[name]))
	}
	return strings.Join(lo.Compact(parts), "/")
}
