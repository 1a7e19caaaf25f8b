package parse

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model"
	"stepcheck/model/human"
)

// logName matches a log's file: with the number that the recorder gives each part after the first, and
// what logrotate or a kubelet has added to the name of an old one.
var logName = regexp.MustCompile(`^(?:([^.].*?)(?:\.p(\d+))?\.jsonl|([^.].*\.(?:log|out)))((?:[.-](\d[\d-]*))?(?:\.gz|\.zst)?)$`)

// A part is a file of a log.
type part struct {
	log    string // what its parts have in common; "" if the file is not named like one
	number int
	old    bool // it has been renamed or compressed
	age    int  // orders such parts, the oldest first
}

func partOf(path string) part {
	match := logName.FindStringSubmatch(filepath.Base(path))
	if match == nil {
		return part{}
	}
	p := part{cmp.Or(match[1], match[3]), wholeNumber(match[2]), match[4] != "", math.MaxInt}
	if rotation := wholeNumber(strings.ReplaceAll(match[5], "-", "")); len(match[5]) >= len("20260101") {
		p.age = rotation
	} else if match[5] != "" { // a count, which grows with the age
		p.age = -rotation
	}
	return p
}

// LogsIn returns the logs in a folder by their names, each as the paths of its parts in order. With live, it leaves out
// the parts that have been rotated or compressed. In a folder without a log, the profiler traces or the saved pages are one.
func LogsIn(folder string, live bool) (map[string][]string, error) {
	entries, err := os.ReadDir(folder)
	logs, others := map[string][]string{}, map[string][]string{}
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(folder, entry.Name())
		switch p := partOf(name); {
		case entry.IsDir(), live && p.old:
		case p.log != "":
			logs[p.log] = append(logs[p.log], path)
		case strings.Contains(name, ".trace.json") && !strings.Contains(name, "merged-"): // that is SGLang's copy of all ranks
			others["trace"] = append(others["trace"], path)
		case strings.HasSuffix(strings.TrimSuffix(name, ".gz"), ".prom"):
			others[pagesName] = append(others[pagesName], path)
		}
	}
	for _, paths := range logs {
		slices.SortStableFunc(paths, func(a, b string) int {
			return cmp.Or(partOf(a).number-partOf(b).number, cmp.Compare(partOf(a).age, partOf(b).age))
		})
	}
	switch {
	case len(logs) > 0 || err != nil || live:
		return logs, err
	case len(others) == 0:
		return nil, fmt.Errorf("the folder %s has no file named *.jsonl or *.log; name the log itself", folder)
	}
	return others, nil
}

// expand puts the logs of a folder in its place.
func expand(paths []string) (files []string, err error) {
	for _, path := range paths {
		logs := map[string][]string{"": {path}}
		if info, missing := os.Stat(path); missing == nil && info.IsDir() && err == nil {
			logs, err = LogsIn(path, false)
		}
		for _, name := range slices.Sorted(maps.Keys(logs)) {
			files = append(files, logs[name]...)
		}
	}
	return files, err
}

// HasLaterPart reports whether the recorder has gone on from the part at path to another.
func HasLaterPart(path string) bool { return len(laterParts(path)) > 0 }

// laterParts returns the next part alone if it is there. The folder is searched only if reading has
// fallen so far behind that both this part and the next are gone.
func laterParts(path string) []string {
	p := partOf(path)
	next := partPath(filepath.Join(filepath.Dir(path), p.log), p.number+1)
	switch {
	case p.log == "" || p.old || !exists(next) && exists(path):
		return nil
	case exists(next):
		return []string{next}
	}
	logs, _ := LogsIn(filepath.Dir(path), true) // none if it is gone too
	return slices.DeleteFunc(logs[p.log], func(part string) bool { return part < next })
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// PartsPrefix returns what the paths have in common if they are the parts of one recorder's log, or else "".
func PartsPrefix(paths []string) (prefix string) {
	for _, path := range paths {
		name := partOf(path).log
		own := filepath.Join(filepath.Dir(path), name)
		if name == "" || filepath.Ext(path) != ".jsonl" || prefix != "" && prefix != own {
			return ""
		}
		prefix = own
	}
	return prefix
}

// warnOfMissingParts names the recorder's parts that come before one of the paths from an index on, and are gone.
func warnOfMissingParts(paths []string, options Options, from int) error {
	last := map[string]int{} // one past the number of each log's last part
	for i, path := range paths {
		log, number := filepath.Join(filepath.Dir(path), partOf(path).log), partOf(path).number
		missing := number - last[log]
		last[log] = number + 1
		if i < from || missing <= 0 || options.Warn == nil || exists(partPath(log, number-1)) {
			continue
		}
		message := fmt.Sprintf("%s of the log before this one, from %s on, cannot be found, so the figures leave out that time",
			human.Plural(missing, "part"), filepath.Base(partPath(log, number-missing)))
		err := options.Warn(model.Warning{Position: model.Position{File: path}, Kind: "missing parts", Message: message})
		if err != nil {
			return err
		}
	}
	return nil
}

func partPath(log string, number int) string {
	if number == 0 {
		return log + ".jsonl"
	}
	return fmt.Sprintf("%s.p%06d.jsonl", log, number)
}
