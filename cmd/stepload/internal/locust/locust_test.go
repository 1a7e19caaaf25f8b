package locust

import (
	"maps"
	"testing"

	"stepcheck/projector/load"
)

// The first three are the examples in Locust's own source.
func TestBucketsAreLocusts(t *testing.T) {
	for ms, want := range map[float64]int{147: 150, 3432: 3400, 58760: 59000, 0.4: 0, 99.4: 99, 125: 120, 1_234_567: 1_235_000} {
		if got := bucket(ms); got != want {
			t.Errorf("bucket(%g) = %d, want %d", ms, got, want)
		}
	}
}

func TestUsersThatAreFinishingStillCount(t *testing.T) {
	order := spawn{UserClasses: map[string]int{"A": 2, "B": 3}}
	for alive, want := range map[int]map[string]int{0: {"A": 0, "B": 0}, 3: {"A": 2, "B": 1}, 7: {"A": 4, "B": 3}} {
		if got := order.classes(alive); !maps.Equal(got, want) {
			t.Errorf("%d users: got %v, want %v", alive, got, want)
		}
	}
}

func TestATestsNameCannotLeaveTheFolder(t *testing.T) {
	order := spawn{Timestamp: 86400}
	order.Parsed.Test = "../elsewhere"
	if got := order.testName(""); got != "19700102-000000" {
		t.Errorf("got %q", got)
	}
}

func TestMasterBeatsFlagBeatsEnvironment(t *testing.T) {
	variables := map[string]string{"BACKEND": "sax", "BEST_OF": "2", "MAX_OUTPUT_LEN": "10", "SAX_MODEL": "/sax/env", "USE_BEAM_SEARCH": "True", "TOKENIZER": "env"}
	env, err := OptionsFromEnv(func(name string) string { return variables[name] })
	if err != nil {
		t.Fatal(err)
	}
	s := Settings{Env: env}
	check := func(master Options, want Options) {
		t.Helper()
		o, err := s.options(Test{Options: master})
		got := Options{Backend: o.Server.Backend, BestOf: o.Server.BestOf, MaxOutputLen: want.MaxOutputLen,
			SaxModel: o.Server.Model, UseBeamSearch: o.Server.BeamSearch, Tokenizer: o.Text.Tokenizer}
		if err != nil || got != want || o.Workload.OutputTokens != load.Fixed(want.MaxOutputLen) {
			t.Errorf("got %+v and a length of %v (%v), want %+v", got, o.Workload.OutputTokens, err, want)
		}
	}
	unset := Options{BestOf: 1}
	check(unset, Options{Backend: "sax", BestOf: 2, MaxOutputLen: 10, SaxModel: "/sax/env", UseBeamSearch: true, Tokenizer: "env"})

	s.Flags.Server.Backend, s.Flags.Server.BestOf, s.Flags.Text.Tokenizer, s.Flags.Workload.OutputTokens = "tgi", 3, "flag", load.Fixed(20)
	check(unset, Options{Backend: "tgi", BestOf: 3, MaxOutputLen: 20, UseBeamSearch: true, Tokenizer: "flag"})

	master := Options{Backend: "sax", BestOf: 4, MaxOutputLen: 30, SaxModel: "/sax/master", UseBeamSearch: true, Tokenizer: "master"}
	check(master, master)
}
