package describe

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/scenario"
	"stepcheck/report"
)

// Commands start the servers that were simulated. Each is for a POSIX shell.
type Commands struct {
	Serve   string   `json:"command"` // of the first replica that decodes, on its first host
	Prefill string   `json:"prefill_command,omitempty"`
	Router  string   `json:"router_command,omitempty"`
	URLs    []string `json:"urls"` // that clients send to

	Checkpoint string `json:"-"`

	Actions []report.Action `json:"start"` // all that has to be run, host by host
}

const (
	mostURLs   = 8    // replicas that a client addresses itself; more are behind a router
	clientPort = 8000 // of the router, or else of a host's first replica
	routedPort = 8100 // of a host's first replica behind a router
	nixlPort   = 5600 // of its side channel. Each of its engines takes one more
	nixlStride = 100
)

// A pool is replicas that one command starts.
type pool struct {
	*scenario.Server
	launch model.Launch
	line   Line
	noun   string
	gpus   int // of one replica

	first string // the command of the first replica
	urls  []string
}

// A cluster gives each replica its hosts, devices and ports.
type cluster struct {
	pools                 []*pool // those that decode, then any that prefill
	perHost, port         int
	disaggregated, single bool // single: it all fits one host
	hosts                 [][]slot
}

// A slot is replicas of one pool, side by side on a host.
type slot struct {
	*pool
	gpu, index, count int // the first one's first device and its place on the host
}

// Start returns the commands of a server whose requests have at most longest tokens, if that is known.
func Start(server *scenario.Server, longest int) Commands {
	c := cluster{perHost: model.Device{}.PerHost(), port: clientPort, disaggregated: server.Prefill != nil}
	if server.Deployment != nil {
		c.perHost = server.Deployment.Device.PerHost()
	}
	c.single = server.Devices() <= c.perHost
	routed := c.disaggregated || server.Replicas > mostURLs
	if routed {
		c.port = routedPort
	}
	if c.disaggregated {
		c.add(server, longest, "decode replica", "kv_consumer")
		c.add(server.Prefill, longest, "prefill replica", "kv_producer")
	} else {
		c.add(server, longest, "replica", "")
	}
	commands := Commands{Actions: c.place()}
	commands.Serve, commands.URLs, commands.Checkpoint = c.pools[0].first, c.pools[0].urls, checkpoint(c.pools[0].launch)
	if c.disaggregated {
		commands.Prefill = c.pools[1].first
	}
	if routed {
		commands.Router, commands.URLs = c.router().String(), []string{"http://localhost:" + strconv.Itoa(clientPort)}
		commands.Actions = append(commands.Actions, report.Action{Text: "Start the router (pip install vllm-router)", Command: commands.Router})
	}
	commands.Actions = append(c.blanks(), commands.Actions...)
	return commands
}

func (c *cluster) add(server *scenario.Server, longest int, noun, role string) {
	spec := server.Spec
	p := &pool{Server: server, launch: launchOf(server), noun: noun, gpus: cmp.Or(spec.TP, 1) * cmp.Or(spec.DP, 1) * cmp.Or(spec.PP, 1)}
	p.line = append(Line{"vllm", "serve", checkpoint(p.launch)}, engineFlags(server, p.launch, longest)...)
	if role != "" {
		p.line.Add("kv-transfer-config", asJSON(map[string]any{"kv_connector": "NixlConnector", "kv_role": role}))
	}
	c.pools = append(c.pools, p)
}

// blanks asks for what the commands leave open.
func (c *cluster) blanks() []report.Action {
	var asks human.Notes
	p, what, limit := c.pools[0], "the model", 0
	if p.Deployment != nil {
		what, limit = fmt.Sprintf("%s with %s weights", p.Deployment.Model.Name, bits(p.Deployment.WeightBits)), p.Deployment.Model.MaxLength()
	}
	asks.AddIf(p.launch.Checkpoint == "", "For %s, put the Hugging Face id or the folder of %s", unknownCheckpoint, what)
	asks.AddIf(limit > 0 && p.Spec.MaxModelLen > limit, "Add the model's own rope scaling as --hf-overrides, since --max-model-len is over the limit in its config")
	asks.AddIf(strings.Contains(p.line.String(), strconv.Quote(unknownDraft)), "For %s, put the checkpoint of an %s head for this model", unknownDraft, p.launch.DraftMethod)
	return lo.Map(asks, func(text string, _ int) report.Action { return report.Action{Text: text} })
}

// place fills the hosts, with the largest replicas first, and says what to run on each.
func (c *cluster) place() (actions []report.Action) {
	for _, p := range slices.SortedStableFunc(slices.Values(c.pools), func(a, b *pool) int { return b.gpus - a.gpus }) {
		if p.gpus > c.perHost {
			actions = append(actions, c.spread(p)...)
		} else {
			c.pack(p)
		}
	}
	for first, end := 0, 1; first < len(c.hosts); first, end = end, end+1 {
		for end < len(c.hosts) && slices.Equal(c.hosts[first], c.hosts[end]) {
			end++
		}
		for _, s := range c.hosts[first] {
			text := "Start " + human.Plural(s.count, s.noun) + c.on(first, end)
			if len(c.pools) == 1 && s.Replicas == 1 {
				text = "Start the server"
			}
			actions = append(actions, report.Action{Text: text, Command: c.script(s)})
		}
	}
	return actions
}

func (c *cluster) hostName(i int) string {
	if c.single {
		return "localhost"
	}
	return "HOST" + strconv.Itoa(i+1)
}

func (c *cluster) on(first, end int) string {
	switch {
	case c.single:
		return ""
	case end == first+1:
		return " on " + c.hostName(first)
	}
	return fmt.Sprintf(" on each of %s to %s", c.hostName(first), c.hostName(end-1))
}

// pack puts replicas that are no larger than a host wherever there is room. A host that a larger one has is nil.
func (c *cluster) pack(p *pool) {
	for host, left := 0, p.Replicas; left > 0; host++ {
		if host == len(c.hosts) {
			c.hosts = append(c.hosts, []slot{})
		}
		s := slot{pool: p}
		for _, before := range c.hosts[host] {
			s.gpu, s.index = s.gpu+before.count*before.gpus, s.index+before.count
		}
		s.count = min(left, (c.perHost-s.gpu)/p.gpus)
		if s.count == 0 || c.hosts[host] == nil {
			continue
		}
		c.hosts[host], left = append(c.hosts[host], s), left-s.count
		for i := range s.count {
			p.urls = append(p.urls, fmt.Sprintf("http://%s:%d", c.hostName(host), c.port+s.index+i))
		}
		if p.first == "" {
			s.count = 1
			p.first = c.script(s)
		}
	}
}

// script starts a slot's replicas: one as it is, or several in a loop.
func (c *cluster) script(s slot) string {
	nth := func(first, step int) string { // a number that goes up from replica to replica
		switch {
		case s.count == 1:
			return strconv.Itoa(first)
		case step == 1 && first == 0:
			return "$i"
		case first == 0:
			return fmt.Sprintf("$((%d*i))", step)
		case step == 1:
			return fmt.Sprintf("$((%d+i))", first)
		}
		return fmt.Sprintf("$((%d+%d*i))", first, step)
	}
	if len(c.pools) == 1 && s.Replicas == 1 {
		return c.command(s.pool, "")
	}
	gpus := strings.Join(lo.Map(lo.RangeFrom(s.gpu, s.gpus), func(gpu, _ int) string { return strconv.Itoa(gpu) }), ",")
	if s.count > 1 && s.gpus == 1 {
		gpus = nth(s.gpu, 1)
	} else if s.count > 1 {
		gpus = fmt.Sprintf("$(seq -s, %s %s)", nth(s.gpu, s.gpus), nth(s.gpu+s.gpus-1, s.gpus))
	}
	line := fmt.Sprintf("%s=%s %s --port %s", s.launch.VisibleDevices, gpus, c.command(s.pool, nth(nixlPort+nixlStride*s.index, nixlStride)), nth(c.port+s.index, 1))
	if s.count == 1 {
		return line
	}
	return fmt.Sprintf("for i in $(seq 0 %d); do\n  %s &\ndone", s.count-1, line)
}

// command is a pool's line behind its environment.
func (c *cluster) command(p *pool, sideChannelPort string) string {
	words := human.Notes(slices.Clone(p.launch.Environment))
	words.AddIf(c.disaggregated, "VLLM_NIXL_SIDE_CHANNEL_PORT=%s", sideChannelPort)
	words.AddIf(c.disaggregated && !c.single, `VLLM_NIXL_SIDE_CHANNEL_HOST="$(hostname)"`)
	return strings.Join(append(words, p.line.String()), " ")
}

// spread gives each of a pool's replicas hosts of its own.
func (c *cluster) spread(p *pool) []report.Action {
	hosts, first := (p.gpus+c.perHost-1)/c.perHost, len(c.hosts)
	if p.Deployment != nil {
		hosts = p.Deployment.Hosts()
	}
	for range p.Replicas {
		p.urls = append(p.urls, fmt.Sprintf("http://%s:%d", c.hostName(len(c.hosts)), c.port))
		c.hosts = append(c.hosts, make([][]slot, hosts)...)
	}
	line := func(rank string) string {
		return fmt.Sprintf("%s --nnodes %d --node-rank %s --master-addr %s", c.command(p, strconv.Itoa(nixlPort)), hosts, rank, c.hostName(first))
	}
	p.first = fmt.Sprintf("%s --port %d", line("0"), c.port)
	others := report.Action{Text: "Join it" + c.on(first+1, first+hosts), Command: line("1") + " --headless"}
	if hosts > 2 {
		others.Text += fmt.Sprintf(", with a --node-rank from 1 to %d", hosts-1)
	}
	actions := []report.Action{{Text: fmt.Sprintf("Start a %s of %d hosts%s", p.noun, hosts, c.on(first, first+1)), Command: p.first}, others}
	if p.Replicas > 1 {
		actions = append(actions, report.Action{Text: fmt.Sprintf("Start %d more likewise, from %s to %s, each with its own first host as --master-addr",
			p.Replicas-1, c.hostName(first+hosts), c.hostName(len(c.hosts)-1))})
	}
	return actions
}

// router has the policy that is nearest to the simulated route. Its consistent_hash would scatter
// conversations, unless every client names them in a header.
func (c *cluster) router() Line {
	policies := map[model.Route]string{model.LeastLoaded: "power_of_two", model.Sticky: "cache_aware", model.Prefix: "cache_aware"}
	line := Line{"vllm-router"}
	line.Add("port", clientPort)
	line.Add("policy", cmp.Or(policies[c.pools[0].Spec.Route], "round_robin"))
	if !c.disaggregated {
		return slices.Concat(line, Line{"--worker-urls"}, c.pools[0].urls)
	}
	line.Add("vllm-pd-disaggregation", true)
	for i, flag := range []string{"decode", "prefill"} {
		for _, url := range c.pools[i].urls {
			line.Add(flag, url)
		}
	}
	return line
}
