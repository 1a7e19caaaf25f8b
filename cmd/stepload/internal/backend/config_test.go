package backend

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// Whatever host a URL names, the connection is made to a server on loopback.
func TestTheDefaultKeyGoesOnlyWhereItBelongs(t *testing.T) {
	t.Setenv("OPENAI_API_KEY", "sk-secret")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer sk-secret" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	defer server.Close()
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Listener.Addr().String())
	}
	for _, c := range []struct {
		url, variable string
		sent          bool
	}{
		{"localhost:8000", "", true}, {"http://127.0.0.2", "", true}, {"http://[::1]:8000/v1", "", true},
		{"https://api.openai.com/v1", "", true}, {"https://eu.API.openai.com", "", true},
		{"http://api.openai.com", "", false}, {"https://api.openai.com.invalid", "", false}, {"https://myapi.openai.com", "", false},
		{"http://192.0.2.1:8000", "", false}, {"https://localhost.invalid", "", false},
		{"http://192.0.2.1:8000", "OPENAI_API_KEY", true},
	} {
		config, err := configure(Options{URL: c.url, APIKeyEnv: c.variable, Dial: dial}, Kinds()[0])
		if err != nil {
			t.Fatal(err)
		}
		_, err = config.Get(t.Context(), "/health")
		config.Close()
		if (err == nil) != c.sent {
			t.Errorf("%s with %q: got %v", c.url, c.variable, err)
		} else if err != nil && !strings.Contains(err.Error(), "only with --api-key-env OPENAI_API_KEY") {
			t.Errorf("%s: the 401 does not say how: %s", c.url, err)
		}
	}
}
