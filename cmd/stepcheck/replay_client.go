package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"unicode"

	"stepcheck/cmd/internal/input"
	"stepcheck/parse/table"
	"stepcheck/projector/load/record"
	"stepcheck/report"
)

// clientTimes are the requests of a stepload run that succeeded, by their ids.
type clientTimes map[string]report.ClientTimes

// readClientTimes takes a run's folder, or its file of records.
func readClientTimes(ctx context.Context, path string) (clientTimes, error) {
	if input.IsFolder(path) {
		path = filepath.Join(path, "requests.jsonl")
	}
	file, err := table.Open(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("--requests takes the folder of a stepload run: %w", err)
	}
	defer file.Close()
	all := clientTimes{}
	reader, err := record.NewReader(file)
	for err == nil {
		var r *record.Record
		r, err = reader.Read()
		if err == nil && r.Cause == "" {
			all[r.ID] = report.ClientTimes{TTFT: r.TTFT(), E2EL: r.End - r.Sent, OutputTokens: r.OutputTokens}
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return all, nil
}

// find looks for the client's id inside the server's, as in "cmpl-ID-0-be2b93e6".
func (all clientTimes) find(id string) (report.ClientTimes, bool) {
	words := strings.FieldsFunc(id, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	for _, word := range append([]string{id}, words...) {
		times, found := all[word]
		if found {
			return times, true
		}
	}
	return report.ClientTimes{}, false
}
