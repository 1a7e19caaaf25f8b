package cli

import "testing"

func TestListensOnLoopbackUnlessTold(t *testing.T) {
	for given, want := range map[string]string{
		"9464": "127.0.0.1:9464", ":9464": "127.0.0.1:9464", "0.0.0.0:80": "0.0.0.0:80", "[::1]:80": "[::1]:80", "true": "", "0": "", "host:99999": "",
	} {
		if got, err := MetricsAddress(given); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q, %v", given, got, err)
		}
	}
}
