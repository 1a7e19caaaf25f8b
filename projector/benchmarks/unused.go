package benchmarks

import (
	"maps"
	"regexp"
	"slices"

	"github.com/samber/lo"

	"stepcheck/model"
)

// likeColumns has what other programs call some of the columns.
var likeColumns = map[string]*regexp.Regexp{
	"tpot_ms":      regexp.MustCompile(`tpot|itl(ms|s)?$|peroutputtoken|intertoken`),
	"ttft_ms":      regexp.MustCompile(`^(mean|median|avg|p\d+)?ttft(mean|median|avg|p\d+)?(ms|s)?$|firsttoken`),
	"output_tok_s": regexp.MustCompile(`throughput|tput|tok(en)?s?(per)?s(ec(ond)?)?$|^tps$`),
	"isl":          regexp.MustCompile(`^(random)?(input|prompt)(seq(uence)?)?(len(gth)?|tok(en)?s)$`),
	"osl":          regexp.MustCompile(`^(random)?output(seq(uence)?)?(len(gth)?|tok(en)?s)$`),
	"range_ratio":  regexp.MustCompile(`rangeratio`),
	"concurrency":  regexp.MustCompile(`^(max)?conc|^(num)?users$|^batch(size)?$`),
	"rate":         regexp.MustCompile(`^re(q|quest)rate$|^[qr]ps$`),
	"requests":     regexp.MustCompile(`^(num|n)(prompts|requests)$|^completed$`),
	"model":        regexp.MustCompile(`^modelname$`),
	"device":       regexp.MustCompile(`^(gpu|accelerator|device)(type|name|model)?$|^(hardware|hw)$`),
	"tp":           regexp.MustCompile(`^t(ensor)?p(arallel(ism)?)?(size)?$|^(num|n)?gpus$|^gpucount$`),
	"dp":           regexp.MustCompile(`^d(ata)?p(arallel(ism)?)?(size)?$`),
	"pp":           regexp.MustCompile(`^p(ipeline)?p(arallel(ism)?)?(size)?$`),
	"ep":           regexp.MustCompile(`^e(xpert)?p(arallel(ism)?)?size$|^enableexpertparallel$`),
	"weight-bits":  regexp.MustCompile(`^quant|^precision$|^weights?(d?type|format)?$`),
	"kv-bits":      regexp.MustCompile(`^kv(cache)?(d?type|precision)$`),
	"eager":        regexp.MustCompile(`eager`),
	"speculative":  regexp.MustCompile(`speculat|^spec(decod|tok)|^mtp`),
}

// warnOfUnused names each column that is only a label, though it looks like one that the table lacks.
func (c *row) warnOfUnused(warnf func(string, ...any)) {
	used := lo.Values(c.columns)
	has := func(name string) bool { return c.column(name) >= 0 }
	for _, name := range slices.Sorted(maps.Keys(c.columns)) {
		if has(name) || slices.ContainsFunc(otherNames[name], has) {
			continue
		}
		for _, i := range c.Like([]string{name}, likeColumns[name]) {
			if !slices.Contains(used, i) {
				warnf("%.40q is not used; if it is %s, give it that name", c.Keys[i], model.Placeholder(name))
				used = append(used, i)
			}
		}
	}
}
