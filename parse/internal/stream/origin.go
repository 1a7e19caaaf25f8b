package stream

import (
	"bytes"
	"cmp"
	"regexp"
	"strings"

	"github.com/samber/lo"
)

const (
	maxName    = 256  // of a process, a container or a source file
	maxOrigins = 4096 // that are remembered; beyond it they are parsed anew
)

// An Origin is the process that wrote a record. All its fields are zero if the log does not say.
type Origin struct {
	Container string // as kubectl or compose names it
	Name      string // such as "EngineCore_DP1" or "Worker_TP0"
	Tag       string // the name with the process id and the host

	DP     int  // the data-parallel rank
	Rank   int  // orders the workers of one engine; 0 is the first, or unknown
	Worker bool // one of several processes that run the same steps
	Ranked bool // its name holds its rank
}

// String names the process for a message.
func (o *Origin) String() string {
	return cmp.Or(strings.TrimSpace(o.Container+" "+o.Tag), "the process without a tag")
}

type originKey struct{ container, parent, tag string }

// cutTags reads the process tags at the start of b. A forked process or a Ray worker has its
// parent's tag before its own. The origin is nil if the tags are those of two siblings, which
// wrote at once: the message could be from either.
func (s *Scanner) cutTags(e *envelope, b []byte) []byte {
	var parent, tag []byte
	for next, rest, ok := cutTag(b); ok; next, rest, ok = cutTag(b) {
		if !bytes.Equal(next, tag) {
			parent, tag = tag, next
		}
		b = rest
	}
	switch {
	case parent != nil && siblings(parent, tag):
		e.Origin = nil
	case tag != nil || e.Origin == nil || e.Origin.Name == "": // else it is a JSON logger's message, behind that one's tag
		e.Origin = s.origin(e.container, parent, tag)
	}
	return b
}

// siblings reports whether two tags are of different processes of one kind. A process that has
// renamed itself has two tags with one id.
func siblings(a, b []byte) bool {
	kind := func(tag []byte) []byte { return tag[:max(0, bytes.IndexAny(tag, "_ "))] }
	first, _ := CountAfter(a, "pid=")
	second, _ := CountAfter(b, "pid=")
	return first != second && bytes.Equal(kind(a), kind(b))
}

// cutTag reads "(Name pid=1) ", Ray's "(Name pid=1, ip=10.0.0.1) " or torchrun's "[rank1]:".
func cutTag(b []byte) (tag, rest []byte, ok bool) {
	closer := ")"
	if fits(b, "[rank") {
		closer = "]:"
	} else if !fits(b, "(") {
		return nil, b, false
	}
	end := bytes.Index(b[:min(len(b), maxName)], []byte(closer))
	tag = b[1:max(end, 1)]
	if end < 0 || closer == ")" && (!Has(tag, "pid=") || Has(tag, "(")) {
		return nil, b, false
	}
	rest, _ = Cut(b[end+len(closer):], " ")
	return tag, rest, true
}

func (s *Scanner) origin(container string, parent, tag []byte) *Origin {
	o := s.origins[originKey{container, string(parent), string(tag)}]
	if o != nil {
		return o
	}
	if len(s.origins) >= maxOrigins {
		clear(s.origins)
	}
	name, _, _ := bytes.Cut(tag, []byte("pid="))
	o = &Origin{Container: container, Name: string(bytes.TrimSpace(name)), Tag: string(tag)}
	o.Worker = Has(name, "Worker")
	o.Ranked = o.Name == "Worker" // vLLM leaves out the rank of an only worker
	for _, marker := range []string{"_PP", "_TP", "rank=", "rank"} {
		rank, ok := CountAfter(name, marker)
		if ok {
			o.Worker, o.Ranked, o.Rank = true, true, o.Rank<<12+min(rank, 1<<12-1)
		}
	}
	for _, marker := range []string{"_DP", "EngineCore_"} {
		for _, tag := range [][]byte{parent, name} {
			dp, ok := CountAfter(tag, marker)
			if ok {
				o.DP = dp
			}
		}
	}
	s.origins[originKey{container, string(parent), o.Tag}] = o
	return o
}

// Collectors such as stern, srun -l, pdsh and syslog put a server's name before each line, in
// forms too many to list. So the name is learnt: it is the first few words of every line that
// stay the same from step to step.

const maxNameWords = 6

var (
	timeWord = regexp.MustCompile(`\d:\d\d:\d\d|^\W*\d+[-/]\d\d[-/]\d|^\W*(\d+\.\d+|\d{9,})\W*$|^(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun|UTC|[\d-]+|\|)$`)
	nameWord = regexp.MustCompile(`^[\[<]?[[:alnum:]][\w.,/@:<>\[\]-]*$|^\([\w./-]+\):?$|(?i)^\{?(host|node|pod|container|instance|replica|server|worker|task|job)\w*=\S+$`)
	rankWord = regexp.MustCompile(`^\d{1,3}$`) // a name at the start of a line, and later a part of a date
	// Words that say what a line is about, and not who wrote it.
	topicWord = regexp.MustCompile(`(?i)\.py|^\[rank|^\W*(std(out|err)|debug|info|warn|error|critical|prefill|decod|mixed|warm|idle|step|iter|batch|context|generat)[a-z]*\W*(:|$)`)
)

// naming says where a line has its server's name.
type naming struct {
	words   int                 // 0 if the lines have none
	message func([]byte) int    // returns where the log's own text starts, or -1
	kinds   map[string]wordKind // of recent words
}

// A word that is neither is part of the text.
type wordKind struct{ isTime, isName bool }

func (n naming) kind(word []byte) wordKind {
	kind, known := n.kinds[string(word)]
	if known {
		return kind
	}
	if len(n.kinds) >= maxOrigins {
		clear(n.kinds)
	}
	kind.isTime = timeWord.Match(word)
	kind.isName = !kind.isTime && nameWord.Match(word) && !topicWord.Match(word)
	n.kinds[string(word)] = kind
	return kind
}

// nameWords returns the first words of the line that could name a server.
func (n naming) nameWords(line []byte) (words [][]byte) {
	lead := line[:min(len(line), maxName)]
	known := messageEnd(lead) // where a process tag or a logger's prefix starts
	at := n.message(line)
	if at >= 0 {
		known = min(known, at)
	} else if known == len(lead) {
		return nil
	}
	lead, _, _ = bytes.Cut(lead[:known], []byte(">:")) // mpirun puts no space behind it
	for i, word := range bytes.Fields(lead) {
		kind := n.kind(word)
		if len(words) < maxNameWords && (kind.isName || i == 0 && rankWord.Match(word)) {
			words = append(words, word)
		} else if !kind.isTime {
			break
		}
	}
	return words
}

// nameOf returns the name that the first n words make, or "" if there are fewer.
func nameOf(words [][]byte, n int) string {
	if len(words) < n {
		return ""
	}
	return string(bytes.Join(words[:n], []byte(" ")))
}

// FindServers learns the servers' names from the line that Peek has read and those after it.
// message is where a line's own text starts, or -1, and starts is true of a step's first line.
// If the lines have a prefix, it reports true, and the scanner starts over at that line.
func (s *Scanner) FindServers(message func([]byte) int, starts func([]byte) bool) bool {
	const enough, most = 64, 2048 // steps; many servers need more of them to recur
	n, first := naming{message: message, kinds: map[string]wordKind{}}, s.queue[s.head]
	if first.Origin.Container != "" || first.Joined || first.Line != s.lines.number || len(n.nameWords(s.stripColour(s.raw))) == 0 {
		return false
	}
	var held []byte
	var firsts, others [][][]byte // the words of the steps' first lines, and of their other lines
	for line, err := s.raw, error(nil); err == nil; line, err = s.lines.next() {
		held = append(held, s.lines.whole(line)...)
		line = bytes.Clone(s.stripColour(line))
		if starts(line) {
			firsts = append(firsts, n.nameWords(line))
			if len(firsts)%enough == 0 && (len(firsts[0]) == 0 || areNames(firsts, nil, len(firsts[0]))) {
				break
			}
		} else if message(line) >= 0 {
			others = append(others, n.nameWords(line))
		}
		if len(firsts) == most || len(held) > aheadBytes {
			break
		}
	}
	for n.words = maxNameWords; n.words > 0 && !areNames(firsts, others, n.words); {
		n.words--
	}
	s.lines.unread, s.lines.number = append(held, s.lines.unread...), first.Line-1
	s.queue, s.head, s.owned, s.last, s.prefix, s.naming = nil, 0, 0, Record{}, nil, n
	return true
}

// areNames reports whether the lines' first n words recur, and are the same on all lines of a step.
func areNames(firsts, others [][][]byte, n int) bool {
	names := lo.CountValuesBy(firsts, func(words [][]byte) string { return nameOf(words, n) })
	strangers := lo.CountBy(others, func(words [][]byte) bool { return names[nameOf(words, n)] == 0 })
	return names[""] == 0 && len(names) > 0 && len(names) <= max(1, len(firsts)/2) && 4*strangers <= len(others)
}
